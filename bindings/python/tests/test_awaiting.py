"""Tickets and waves in asyncio."""

import asyncio
import subprocess
import threading

import pytest

import bundled
import understage
from support import MANY_ROWS, SLOWLY, TIMEOUT_SECONDS, TOKENS, assert_bits, joined, long_request


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, TIMEOUT_SECONDS))


async def started(awaitable):
    """A task that is waiting for it."""
    task = asyncio.ensure_future(awaitable)
    for _ in range(3):
        await asyncio.sleep(0)
    assert not task.done()
    return task


@pytest.fixture
def slow_engine(large_table):
    with understage.open(large_table, config=SLOWLY) as engine:
        yield engine


def test_tickets_are_awaited_with_no_thread(qwen, qwen_folder):
    engine = understage.open(qwen_folder)
    counts = range(300, 0, -7)

    async def main():
        results = await asyncio.gather(
            *(engine.submit_gather(TOKENS[:n], dtype="bf16") for n in counts)
        )
        assert threading.active_count() == threads
        return results

    threads = threading.active_count()
    for rows, count in zip(run(main()), counts):
        assert_bits(rows, qwen.expected(TOKENS[:count]))


def test_a_completion_that_nobody_takes_does_not_spin_the_loop(slow_engine, monkeypatch):
    untaken = slow_engine.submit_rows([1])
    ids, out = long_request(slow_engine)
    wakings = []
    monkeypatch.setattr(
        asyncio.Event, "set", lambda event, set=asyncio.Event.set: (wakings.append(1), set(event))
    )

    async def main():
        return await slow_engine.submit_rows(ids[:5000], out=out[: 5000 * 160])

    run(main())
    assert 1 <= len(wakings) <= 4
    assert untaken.done()


def test_a_task_is_woken_if_another_takes_its_completion(slow_engine):
    ids, out = long_request(slow_engine)

    async def main():
        ticket = slow_engine.submit_rows(ids[:20_000], out=out[: 20_000 * 160])
        task = await started(ticket)
        assert ticket.result() is await task

    run(main())


def test_cancelling_the_task_cancels_the_request(slow_engine):
    ids, out = long_request(slow_engine)
    ticket = slow_engine.submit_rows(ids, out=out)

    async def main():
        task = await started(ticket)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    run(main())
    assert ticket.done()
    assert slow_engine.stats().reads < MANY_ROWS / 2


def test_shutdown_ends_the_requests_and_keeps_the_statistics(slow_engine):
    ids, out = long_request(slow_engine)

    async def main():
        task = await started(slow_engine.submit_rows(ids, out=out))
        slow_engine.shutdown()
        with pytest.raises(understage.StoppedError):
            await task

    run(main())
    assert slow_engine.stats().reads < MANY_ROWS / 2
    with pytest.raises(understage.StoppedError):
        slow_engine.rows([0])


def test_an_inline_pipeline_cannot_be_awaited(large_table):
    engine = understage.open(large_table, config=SLOWLY, pipeline="inline")
    ids, out = long_request(engine)
    with pytest.raises(understage.ConfigError, match="no eventfd"):
        run(engine.submit_rows(ids, out=out))


def test_tasks_share_a_few_slots(experts_file, banks):
    engine = understage.open(experts_file, slots=3)
    experts = len(banks[1])

    async def read_all(first):
        ids = [(first + step) % experts for step in range(experts - 2)]
        seen = []
        async with engine.waves(
            1, ids, wait_for_slots=True, in_landing_order=first % 2 == 0
        ) as waves:
            async for lease in waves:
                await asyncio.sleep(0)
                for expert in lease.ids:
                    assert_bits(joined(lease.planes(expert)), banks[1][expert])
                seen += lease.ids
        assert sorted(seen) == sorted(ids)

    async def main():
        await asyncio.gather(*map(read_all, range(5)))

    run(main())


@pytest.mark.parametrize("ending", ["cancel", "close", "ticket"])
def test_giving_up_a_wait_for_slots_holds_none(experts_file, ending):
    engine = understage.open(experts_file, slots=2)

    async def read(waves):
        async with waves:
            return [lease.ids async for lease in waves]

    async def main():
        with await engine.submit_acquire(1, [0, 1]):
            if ending == "ticket":
                waves = None
                task = await started(engine.submit_acquire(1, [2, 3], wait_for_slots=True))
            else:
                task = await started(read(waves := engine.waves(1, [2, 3], wait_for_slots=True)))
            (waves.close if ending == "close" else task.cancel)()
            error = understage.CancelledError if ending == "close" else asyncio.CancelledError
            with pytest.raises(error):
                await task
        with await engine.submit_acquire(1, [4, 5]) as lease:
            assert lease.ids == (4, 5)

    run(main())


def test_example(run_python, binary, direct_io, tmp_path):
    if not direct_io:
        pytest.skip("this model requires direct I/O")
    model = tmp_path / "model.gguf"
    subprocess.run([binary, "synth", "deepseek", model], check=True, capture_output=True)
    lines = run_python(bundled.ROOT / "bindings/python/examples/batching.py", model).splitlines()
    sizes = [int(line.split()[-1]) for line in lines if line.startswith("a batch")]
    assert (max(sizes), sizes[-1]) == (3, 1)
    batched, alone = (line.partition(":")[2] for line in lines if line.startswith("long"))
    assert batched == alone
    assert batched.count(",") == 8
