"""The core's events reach `logging`. Each case has a process of its own, where a call is denied."""

import pytest

from support import WITH_HELPERS

PRELUDE = """
import errno, logging, os, sys, threading
import seccomp, understage
from support import SLOWLY, long_request, run_in_fork, wait_until

records = []
logger = logging.getLogger("understage")

def collect(emit=records.append):
    handler = logging.Handler()
    handler.emit = emit
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)

def logged(text):
    return [record for record in records if text in record.getMessage()]
"""
NO_RING = "io_uring is missing or denied"
FALLBACK = "through the page cache"


@pytest.fixture
def run(run_python, large_table):
    def run(script, prelude=PRELUDE):
        return run_python("-c", prelude + script, large_table, env=WITH_HELPERS)

    return run


@pytest.fixture
def with_direct_io(direct_io):
    if not direct_io:
        pytest.skip("there is no direct I/O to fall back from")


def test_an_openings_warning_is_logged_before_it_returns_and_spans_are_not(run):
    run(f"""
collect()
seccomp.deny_io_uring()
counts = []
def work():
    engine = understage.open(sys.argv[1])
    counts.append(len(logged("{NO_RING}")))
    engine.gather([1, 2])
    counts.append(len(records) - len(engine.info.warnings))
# The main thread, which runs pending calls, is asleep meanwhile.
thread = threading.Thread(target=work)
thread.start()
thread.join()
assert counts == [1, 0], (counts, records)
assert (records[0].name, records[0].levelno) == ("understage", logging.WARNING)
""")


def test_a_warning_is_shown_once_without_a_handler(run):
    output = run("""
seccomp.deny_io_uring()
sys.stderr = sys.stdout
understage.open(sys.argv[1]).gather([1])
""")
    assert output.count(NO_RING) == 1


@pytest.mark.usefixtures("with_direct_io")
def test_a_late_fallback_is_logged_with_no_further_call(run):
    run(f"""
collect()
engine = understage.open(sys.argv[1], config=SLOWLY)
before = engine.info
ids, out = long_request(engine)
ticket = engine.submit_rows(ids, out=out)
seccomp.deny_pread(errno.EINVAL)
wait_until(lambda: logged("{FALLBACK}"))
assert {{record.thread for record in records}} == {{threading.get_ident()}}

# The read through the page cache is denied too.
try:
    ticket.result()
    raise AssertionError("it was served")
except understage.ReadError as error:
    assert (error.errno, os.path.dirname(error.filename)) == (errno.EINVAL, sys.argv[1])
assert (before.direct_io, engine.info.direct_io) == (True, False)
assert "{FALLBACK}" in engine.info.warnings[len(before.warnings)]
stats = engine.stats()
assert min(stats.direct_io_fallbacks, stats.read_errors, stats.failed_requests) > 0, stats
""")


def test_a_forked_child_logs_its_own_events(run):
    run(f"""
collect()
seccomp.deny_io_uring()
understage.open(sys.argv[1])
def check():
    understage.open(sys.argv[1])
    assert len(logged("{NO_RING}")) == 2
run_in_fork(check)
assert len(logged("{NO_RING}")) == 1
""")


def test_a_failing_handler_spoils_no_call_and_ctrl_c_in_one_is_raised(run):
    run("""
def fail(record):
    raise failure
collect(fail)
seccomp.deny_io_uring()
reported = []
sys.unraisablehook = reported.append

failure = ValueError()
understage.open(sys.argv[1]).gather([1])
assert reported[0].exc_value is failure

failure = KeyboardInterrupt()
try:
    understage.open(sys.argv[1])
    wait_until(lambda: False)
except KeyboardInterrupt:
    pass
""")


@pytest.mark.usefixtures("with_direct_io")
def test_an_event_while_the_interpreter_exits(run):
    """A handler that was registered before the package's runs after it."""
    script = """
import atexit, errno, sys
def fail_late():
    seccomp.deny_pread(errno.EINVAL)
    support.wait_until(ticket.done)
    print("ended")
atexit.register(fail_late)
import seccomp, support, understage
engine = understage.open(sys.argv[1], config=support.SLOWLY)
ids, out = support.long_request(engine)
ticket = engine.submit_rows(ids, out=out)
"""
    assert run(script, prelude="") == "ended\n"
