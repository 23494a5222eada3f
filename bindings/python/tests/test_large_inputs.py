"""An input of any size gives a result or an exception, and Ctrl-C is answered meanwhile."""

import array
import ctypes
import functools
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import understage
from support import TIMEOUT_SECONDS

# More than the binding converts between two pauses.
LONG = 300_000

UNDER_A_LIMIT = """
import resource, sys
import numpy as np
import understage

engine = understage.open(sys.argv[1])
experts = understage.open(sys.argv[2], slots=4)
checkpoint = engine.checkpoint
engine.gather([1])
experts.acquire(1, [1]).release()
N = 4_000_000
zeros = np.zeros(N, np.uint8)
text = "x" * (16 * N)
{setup}

_, unlimited = resource.getrlimit(resource.RLIMIT_AS)
outcomes = set()
# Each limit lets the call get a little further.
for spare in range(2 * N, 40 * N, 3 * N):
    with open("/proc/self/statm") as sizes:
        used = int(sizes.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, unlimited))
    try:
        {call}
        break
    except (MemoryError, understage.Error) as error:
        outcomes.add(type(error).__name__)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (unlimited, unlimited))
assert outcomes, "no limit was felt"
engine.gather([1])
experts.acquire(1, [2]).release()
"""


@pytest.mark.parametrize(
    ("setup", "call"),
    [
        ("", "checkpoint.row_ids(zeros)"),
        ("", "checkpoint.row_ids([1], history=zeros, mask=np.zeros(N + 2, bool))"),
        ("", "engine.hint_rows(zeros)"),
        ("", "engine.hint_gather(zeros)"),
        ("", "engine.hint_gather(zeros[: N // 2].reshape(-1, 8))"),
        ("", "engine.gather(np.zeros((N // 16, 0), int))"),
        ("", "engine.gather([1], heads=zeros)"),
        ("", "experts.acquire(1, zeros).release()"),
        ("out = np.zeros(N, np.int32)", "experts.acquire(1, zeros, slots_out=out).release()"),
        ("", "experts.waves(1, zeros).close()"),
        ("", "engine.gather([1], dtype=text)"),
        ("", "understage.Checkpoint(text)"),
        ("", "understage.plan(checkpoint, backend=text)"),
        ("", "understage.plan(checkpoint, config={'io': {'reader': text}})"),
    ],
)
def test_running_out_of_memory_is_an_exception(run_python, qwen_folder, experts_file, setup, call):
    run_python("-c", UNDER_A_LIMIT.format(setup=setup, call=call), qwen_folder, experts_file)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("engine.gather(range(10**9))", "(CapacityError|RequestError|MemoryError)"),
        ("engine.gather(range(10**30))", "CapacityError"),
        ("engine.rows(np.broadcast_to(0, 10**14))", "CapacityError"),
        ("engine.rows([[0] * 10**5] * 10**5, out=np.empty(160, 'f4'))", "RequestError: out has"),
        ("engine.gather([1], mask=np.broadcast_to(1, 10**12))", "RequestError: mask has"),
        ("engine.gather([1], tables=range(10**12))", "RequestError: tables has"),
        ("engine.hint_gather(range(10**8))", "RequestError: tokens has 1000 at position 1000"),
        ("engine.hint_rows(np.broadcast_to(0, 10**15))", "MemoryError"),
        ("experts.waves(1, range(10**8))", "RequestError: ids has 11 at position 11"),
        ("experts.acquire(1, range(10**12), slots_out=np.empty(1, 'i4'))", "slots_out has shape"),
    ],
)
def test_what_cannot_be_served_is_refused_unread(qwen_folder, experts_file, call, error):
    script = f"""
import resource, sys, numpy as np, understage
engine = understage.open(sys.argv[1])
experts = understage.open(sys.argv[2], slots=4)
with open("/proc/self/statm") as sizes:
    limit = int(sizes.read().split()[0]) * resource.getpagesize() + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
{call}
"""
    command = [sys.executable, "-c", script, qwen_folder, experts_file]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert re.search(error, result.stderr.splitlines()[-1]), result.stderr


def ending_in_a_fault(count):
    values = np.zeros(count, np.int8)
    values[-1] = -1
    return values


@pytest.mark.parametrize(
    "make",
    [
        lambda count: ending_in_a_fault(count).tolist(),
        ending_in_a_fault,
        lambda count: ending_in_a_fault(2 * count)[1::2],
        lambda count: ending_in_a_fault(2 * count)[None, 1::2],
        lambda count: [[]] * (count // 10) + [[-1]],
    ],
    ids=["list", "packed", "strided", "strided row", "empty lists"],
)
def test_ctrl_c_ends_a_long_conversion(qwen_folder, make):
    """A conversion that never looked for signals would reach the fault at its end."""
    checkpoint = understage.Checkpoint(qwen_folder)
    history = make(50 * LONG)

    class Zero:
        # It returns 0. No Python code runs in it, so the signal stays pending.
        tolist = staticmethod(functools.partial(ctypes.CDLL(None)["raise"], int(signal.SIGINT)))

    def on_signal(*_):
        # A KeyboardInterrupt that came too late would end the whole run.
        raise InterruptedError

    previous = signal.signal(signal.SIGINT, on_signal)
    try:
        with pytest.raises(InterruptedError):
            checkpoint.row_ids([Zero()], history=history)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.ndarray.tolist,
        lambda tokens: np.repeat(tokens, 2)[::2],
        lambda tokens: np.repeat(tokens, 2)[None, ::2],
        lambda tokens: array.array("q", tokens),
        memoryview,
    ],
)
def test_long_inputs_of_each_form_are_served(engram_file, convert):
    checkpoint = understage.Checkpoint(engram_file)
    random = np.random.default_rng(0)
    tokens = random.integers(0, checkpoint.tables[0].vocab_size, 5 + LONG)
    mask = random.random(5 + LONG) < 0.9
    ids = np.asarray(checkpoint.row_ids(convert(tokens[5:]), history=tokens[:5], mask=mask))
    for at in range(5, 5 + LONG, 10_000):
        short = {"history": tokens[at - 5 : at], "mask": mask[at - 5 : at + 10_000]}
        expected = checkpoint.row_ids(tokens[at : at + 10_000], **short)
        assert np.array_equal(ids[at - 5 :][:10_000], expected)


def test_an_array_of_lists_is_larger_than_its_shape(qwen_folder):
    engine = understage.open(qwen_folder)
    lists = np.empty(2, object)
    lists[:] = [[1] * 50, [2] * 50]
    expected = engine.rows(lists.tolist(), dtype="raw")
    assert np.array_equal(engine.rows(lists, dtype="raw"), expected)
