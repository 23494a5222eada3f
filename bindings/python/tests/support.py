import contextlib
import mmap
import os
import signal
import socket
import sys
import time
import traceback
import warnings

import numpy as np

import bundled
from cli import assert_same
from qwen_files import SMALL

TOKENS = bundled.prose(300, SMALL["vocab_size"])
TIMEOUT_SECONDS = 60
# The environment of a child interpreter that imports the tests' own modules.
WITH_HELPERS = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}

# Nearly a read for each row, one at a time: long enough to be overtaken on any machine.
MANY_ROWS = 1_000_000
SLOWLY = {
    "io": {"reader": "pread", "pread_threads": 1, "max_row_read": 512},
    "rows": {"cache_mib": 0, "batch_tokens": 16},
}


def assert_bits(rows, expected):
    """`expected` is unsigned integers, so that NaNs and signed zeros count."""
    rows = np.asarray(rows)
    assert (rows.shape, rows.itemsize) == (expected.shape, expected.itemsize)
    assert_same(rows.view(expected.dtype), expected)


def joined(planes, read=np.asarray):
    return np.hstack([read(plane).ravel() for plane in planes.values()])


def long_request(engine):
    """Ids, and a destination in which a write after its release would crash."""
    ids = np.random.default_rng(0).integers(0, engine.checkpoint.tables[0].rows, MANY_ROWS)
    return ids, np.frombuffer(mmap.mmap(-1, MANY_ROWS * 160), np.uint8)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@contextlib.contextmanager
def threads_switch_only_when_they_wait():
    """A thread that has announced a call is then inside it by the time that another runs."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(TIMEOUT_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def run_in_fork(check):
    """Fails if `check` raises or hangs in a forked child."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(TIMEOUT_SECONDS)
            check()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code == 0, "the child hung" if code == -signal.SIGALRM else f"the child gave {code}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
