"""Closing an engine, or waves, that others are still using."""

import asyncio
import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import understage
from expert_files import EXPERTS
from support import (
    MANY_ROWS,
    TIMEOUT_SECONDS,
    TOKENS,
    assert_bits,
    joined,
    long_request,
    threads_switch_only_when_they_wait,
    wait_until,
)


def test_a_call_on_another_thread_is_stopped(slow):
    ids, out = long_request(slow)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(slow.rows, ids, out=out)
        wait_until(lambda: slow.stats().reads > 100)
        slow.close()
        assert isinstance(call.exception(), understage.StoppedError)


def test_a_ticket_is_stopped_and_nothing_is_written_afterwards(slow):
    ids, out = long_request(slow)
    ticket = slow.submit_rows(ids, out=out)
    slow.close()
    written = np.count_nonzero(out)
    assert ticket.done()
    with pytest.raises(understage.StoppedError, match="closed"):
        ticket.result()
    assert np.count_nonzero(out) == written < MANY_ROWS * 80


def test_a_finished_ticket_keeps_its_result(qwen, qwen_folder):
    with understage.open(qwen_folder) as engine:
        ticket = engine.submit_gather(TOKENS, dtype="bf16")
        wait_until(ticket.done)
    assert_bits(ticket.result(), qwen.expected(TOKENS))
    with pytest.raises(understage.StoppedError, match="closed"):
        engine.gather([1])
    engine.close()


@pytest.mark.parametrize("pipeline", ["fused", "inline", "staged"])
def test_leases_and_views_stay_valid_and_waves_stop(experts_file, banks, pipeline):
    with understage.open(experts_file, slots=4, pipeline=pipeline) as engine:
        lease = engine.acquire(1, [6])
        waves = engine.waves(1, range(EXPERTS))
        # No lease is left on this layer's slots.
        arrays = engine.slot_arrays(3)
        [slot] = engine.acquire(3, [2]).slots
    with pytest.raises(understage.StoppedError):
        list(waves)
    assert np.array_equal(joined(lease.planes(6)), banks[1][6])
    lease.release()
    del engine, lease, waves
    assert np.array_equal(joined(arrays, lambda array: np.asarray(array)[slot]), banks[3][2])


def test_the_threads_end_though_a_lease_lives(experts_file):
    def threads():
        return set(os.listdir("/proc/self/task"))

    before = threads()
    engine = understage.open(experts_file, slots=4)
    lease = engine.acquire(1, [6])
    started = threads() - before
    engine.close()
    assert started
    wait_until(lambda: not started & threads())
    lease.release()


def test_cancelling_a_task_that_awaits_a_wave(experts_file):
    engine = understage.open(experts_file, slots=1)

    async def consume():
        with engine.waves(1, range(EXPERTS)) as waves:
            while await asyncio.to_thread(next, waves, None):
                pass
        await asyncio.Event().wait()

    async def cancel_at(turn):
        task = asyncio.create_task(consume())
        for _ in range(turn):
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    for turn in range(1, 100):
        asyncio.run(cancel_at(turn))
        # The one slot is free again.
        engine.acquire(1, [turn % EXPERTS]).release()


def test_closing_waves_that_another_thread_is_advancing(experts_file):
    engine = understage.open(experts_file, slots=1)
    waves = engine.waves(1, range(EXPERTS))

    def advance():
        with contextlib.suppress(understage.CancelledError):
            next(waves, None)

    thread = threading.Thread(target=advance)
    with threads_switch_only_when_they_wait():
        thread.start()
        assert waves.resident == ()
        waves.close()
    thread.join(TIMEOUT_SECONDS)
    assert list(waves) == []
    engine.acquire(1, [EXPERTS - 1]).release()


def test_threads_share_waves(experts_file):
    waves = understage.open(experts_file, slots=1).waves(1, range(EXPERTS))
    with ThreadPoolExecutor(4) as pool:
        leases = list(pool.map(lambda _: next(waves), range(EXPERTS)))
    assert sorted(lease.ids[0] for lease in leases) == list(range(EXPERTS))
