"""Runs the binary as a script would, and reads back what it wrote."""

import json
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np

DTYPES = {"raw": "u1", "bf16": "<u2", "f32": "<u4"}
# Only turns a hang into a failure.
TIMEOUT_SECONDS = 300


class Cli:
    def __init__(self, binary, scratch, direct_io):
        self.binary = binary
        self.scratch = scratch
        self.direct_io = direct_io
        self.environment = dict(os.environ, HF_HUB_OFFLINE="1")
        self.device = None
        # Resource limits for the commands, such as RLIMIT_CPU.
        self.limits = {}
        self.out = scratch / "out" / "result.bin"
        self.out.parent.mkdir()

    def run(self, *arguments):
        return subprocess.run(**self._process(arguments), timeout=TIMEOUT_SECONDS)

    def start(self, *arguments, stdin=subprocess.DEVNULL):
        return subprocess.Popen(**self._process(arguments, stdin))

    def _process(self, arguments, stdin=subprocess.DEVNULL):
        return {
            "args": [self.binary, *map(str, arguments)],
            "env": self.environment,
            "stdin": stdin,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "preexec_fn": self._prepare,
        }

    def _prepare(self):
        # The tests themselves may run under nohup.
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        for kind, limit in self.limits.items():
            resource.setrlimit(kind, (limit, limit))

    def succeed(self, *arguments):
        result = self.run(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def report(self, *arguments):
        return json.loads(self.succeed(*arguments, "--json"))

    def refusal(self, *arguments):
        """The message of a command that must fail cleanly."""
        result = self.run(*arguments)
        # A panic exits with 101, and a signal gives a negative status.
        assert result.returncode in (1, 2), result.stderr
        assert list(self.out.parent.iterdir()) == [], "a failure left output behind"
        # The temporary folder's own name could hold a number that a test looks for.
        return result.stderr.replace(str(self.scratch.parent), "")

    def assert_refused(self, checkpoint, *phrases):
        """Opening it must fail with a message that has all these phrases."""
        message = self.refusal("inspect", checkpoint)
        assert [phrase for phrase in phrases if str(phrase) not in message] == [], message

    def note(self, checkpoint, tables, layers):
        """The one note of a checkpoint that serves so many tables, and these layers' experts."""
        report = self.report("inspect", checkpoint)
        assert len(report["tables"]) == tables
        assert [bank["layer"] for bank in report["experts"]] == layers
        [note] = report["notes"]
        return note

    def gather_arguments(self, checkpoint, tokens, mask=None, **options):
        """`tokens` is a list of ids, or a file of them."""
        if not isinstance(tokens, Path):
            tokens = self._write("tokens.txt", " ".join(map(str, tokens)))
        if mask is not None:
            mask = self._write("mask.txt", " ".join(str(int(bit)) for bit in mask))
        return ["gather", checkpoint, *self._flags(tokens=tokens, mask=mask, **options)]

    def gather(self, checkpoint, tokens, mask=None, dtype="bf16", **options):
        """The values as flat bit patterns, so that NaN and -0.0 compare exactly, and the report."""
        arguments = self.gather_arguments(checkpoint, tokens, mask, dtype=dtype, **options)
        report = self.report(*arguments)
        return np.fromfile(self.out, DTYPES[dtype]), report

    def replay_arguments(self, checkpoint, trace, slots, cache_mib=64, **options):
        flags = self._flags(trace=trace, slots=slots, cache_mib=cache_mib, policy="lru", **options)
        return ["replay", checkpoint, *flags]

    def replay(self, checkpoint, trace, slots, **options):
        report = self.report(*self.replay_arguments(checkpoint, trace, slots, **options))
        return np.fromfile(self.out, "u1"), report

    def _flags(self, reader=None, decoder=None, sparse=False, **options):
        # DeepSeek is refused without direct I/O unless a setting allows it.
        direct = None if self.direct_io else "off"
        settings = {"io.reader": reader, "io.direct": direct, "rows.decoder": decoder}
        config = "".join(f'{key} = "{value}"\n' for key, value in settings.items() if value)
        config += "io.check_download = false\n" if sparse else ""
        options = {
            "config": self._write("config.toml", config) if config else None,
            "device": self.device,
            "out": self.out,
            **options,
        }
        given = {name: value for name, value in options.items() if value is not None}
        return [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]

    def _write(self, name, text):
        path = self.scratch / name
        path.write_text(text)
        return path


def wait_until(process, condition):
    """Polls `condition`, which must come true while `process` is still running."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def assert_same(actual, expected):
    """Compares flat output with a shaped array, and locates a difference in that shape."""
    assert (actual.dtype, actual.size) == (expected.dtype, expected.size)
    actual = actual.reshape(expected.shape)
    wrong = actual != expected
    if wrong.any():
        first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} values differ; "
            f"{first} is {actual[first]:#x}, expected {expected[first]:#x}"
        )
