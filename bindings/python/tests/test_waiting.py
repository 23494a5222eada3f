"""Tickets, threads and Ctrl-C."""

import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import understage
from support import MANY_ROWS, SLOWLY, TOKENS, assert_bits, long_request


def assert_abandoned(engine):
    reads = engine.stats().reads
    assert reads < MANY_ROWS / 2
    engine.rows([0])
    assert engine.stats().reads == reads + 1


def test_tickets_complete_in_any_order_and_keep_their_result(qwen, qwen_folder):
    engine = understage.open(qwen_folder)
    tickets = [engine.submit_gather(TOKENS[:count], dtype="bf16") for count in (300, 1, 50)]
    for ticket, count in zip(tickets[::-1], (50, 1, 300)):
        assert_bits(ticket.result(), qwen.expected(TOKENS[:count]))
        assert ticket.done()
        assert ticket.result(0) is ticket.result()


def test_blocking_calls_get_through_when_no_ticket_is_left(qwen, qwen_folder):
    engine = understage.open(qwen_folder)
    tickets = [engine.submit_gather([1]) for _ in range(256)]
    with pytest.raises(understage.BusyError):
        engine.submit_gather([1])
    assert_bits(engine.gather(TOKENS, dtype="bf16"), qwen.expected(TOKENS))
    tickets.pop()
    engine.submit_gather([1]).result()


def test_timeout_then_cancel(slow):
    ids, out = long_request(slow)
    ticket = slow.submit_rows(ids, out=out)
    with pytest.raises(TimeoutError):
        ticket.result(0.001)
    assert not ticket.done()
    ticket.cancel()
    for _ in range(2):
        with pytest.raises(understage.CancelledError):
            ticket.result()
    assert_abandoned(slow)


def test_a_forgotten_ticket_keeps_its_destination_until_the_writes_end(slow):
    ids, out = long_request(slow)
    ticket = slow.submit_rows(ids, out=out)
    reads_at_release = []
    weakref.finalize(out, lambda: reads_at_release.append(slow.stats().reads))
    del out
    while slow.stats().reads < 100:
        assert not ticket.done()
    assert not reads_at_release
    del ticket
    assert reads_at_release == [slow.stats().reads]
    assert_abandoned(slow)


def test_ctrl_c_cancels_a_wait_that_lets_other_threads_run(slow):
    def interrupt():
        while slow.stats().reads < 100:
            pass
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    ids, out = long_request(slow)
    # A background job starts with the signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        slow.rows(ids, out=out)
    signal.signal(signal.SIGINT, previous)
    assert_abandoned(slow)


def test_threads_share_an_engine_and_a_ticket(qwen, qwen_folder):
    engine = understage.open(qwen_folder)
    expected = qwen.expected(TOKENS)
    ticket = engine.submit_gather(TOKENS)

    def step(at):
        rows = engine.gather(TOKENS[at : at + 3], history=TOKENS[:at], dtype="bf16")
        assert_bits(rows, expected[at : at + 3])
        return ticket.result()

    with ThreadPoolExecutor(8) as pool:
        assert len({id(rows) for rows in list(pool.map(step, range(200)))}) == 1


def test_exiting_with_work_under_way(run_python, large_table, experts_file):
    script = f"""
import sys, understage
ticket = understage.open(sys.argv[1], config={SLOWLY}).submit_rows(range(100_000), dtype="raw")
waves = understage.open(sys.argv[2], slots=4).waves(1, range(11))
lease = next(waves)
"""
    run_python("-c", script, large_table, experts_file)
