"""What a forked child can do with the objects that it inherits."""

import contextlib
import threading
import types

import pytest

import understage
from expert_files import EXPERTS
from support import (
    TOKENS,
    assert_bits,
    long_request,
    run_in_fork,
    threads_switch_only_when_they_wait,
    wait_until,
)


def assert_stopped(*calls):
    for call in calls:
        with pytest.raises(understage.StoppedError, match="forked"):
            call()


def test_a_child_fails_at_once_and_leaves_the_parent_alone(qwen, qwen_folder, experts_file):
    expected = qwen.expected(TOKENS)
    held = types.SimpleNamespace(engine=understage.open(qwen_folder))
    held.finished = held.engine.submit_gather(TOKENS, dtype="bf16")
    rows = held.finished.result()
    held.ticket = held.engine.submit_gather(TOKENS, dtype="bf16")
    held.experts = understage.open(experts_file, slots=4)
    held.lease = held.experts.acquire(1, [2])
    held.acquire = held.experts.submit_acquire(1, [3])
    held.waves = held.experts.waves(1, [2])
    held.views = held.experts.slot_arrays(1)

    def check():
        assert_stopped(
            lambda: held.engine.gather([1]),
            lambda: held.engine.hint_rows([1]),
            lambda: held.experts.acquire(1, [2]),
            lambda: held.experts.slot_arrays(1),
            lambda: held.lease.planes(2),
            lambda: next(held.waves),
            held.engine.verify,
            held.ticket.result,
            held.acquire.result,
        )
        assert held.finished.result() is rows
        assert (held.lease.ids, held.waves.resident) == ((2,), (2,))
        assert held.engine.stats().reads > 0
        assert held.engine.info.device == "host"
        assert len(held.experts.layer_stats()) == 2
        checkpoint = held.engine.checkpoint
        for end in (held.ticket.cancel, held.lease.release, held.waves.close, held.engine.close):
            end()
        vars(held).clear()
        assert_bits(rows, expected)
        assert_bits(understage.open(checkpoint).gather(TOKENS, dtype="bf16"), expected)

    run_in_fork(check)
    assert_bits(held.ticket.result(), expected)
    assert_bits(held.engine.gather(TOKENS[::-1], dtype="bf16"), qwen.expected(TOKENS[::-1]))


def test_a_ticket_that_another_thread_is_waiting_for(slow):
    ids, out = long_request(slow)
    tickets = [slow.submit_rows(ids, out=out)]

    def wait():
        with contextlib.suppress(understage.CancelledError):
            tickets[0].result()

    def check():
        with pytest.raises(understage.StoppedError):
            tickets[0].result(timeout=1)
        assert tickets.pop().done()

    waiter = threading.Thread(target=wait)
    waiter.start()
    try:
        for _ in range(5):
            # By then the waiter is back in its wait, most of the time.
            reads = slow.stats().reads + 20
            wait_until(lambda reads=reads: slow.stats().reads > reads)
            run_in_fork(check)
    finally:
        tickets[0].cancel()
        waiter.join()


def test_waves_that_another_thread_is_advancing(experts_file):
    waves = understage.open(experts_file, slots=1).waves(1, range(EXPERTS))

    def check():
        assert_stopped(lambda: next(waves))
        waves.close()

    served = []
    walker = threading.Thread(target=lambda: served.extend(lease.ids[0] for lease in waves))
    with threads_switch_only_when_they_wait():
        walker.start()
        run_in_fork(check)
    walker.join()
    assert served == list(range(EXPERTS))
