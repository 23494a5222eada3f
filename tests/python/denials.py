"""Makes a child process lack io_uring or direct I/O, as a container or a file system would."""

import ctypes
import errno
import json
import os
import platform
import struct
import subprocess

import pytest

from cli import TIMEOUT_SECONDS
from machine import LIBC, SYS_IO_URING_SETUP

SYS_PREAD = {"x86_64": 17, "aarch64": 67}
DENIED_READ_BYTES = 16384
SYS_OPENAT = {"x86_64": 257, "aarch64": 56}
LOAD, IF_EQUAL, IF_SET, RETURN = 0x20, 0x15, 0x45, 0x06
ALLOW, FAIL_WITH = 0x7FFF_0000, 0x0005_0000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2


def report_without(missing, cli, *arguments):
    """The command's JSON, where `missing` is `io_uring` or `direct_io`."""
    result = run_without(missing, cli, *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def run_without(missing, cli, *arguments):
    """`missing` may also be `some_reads`, which refuses each pread of DENIED_READ_BYTES."""
    if platform.machine() not in SYS_OPENAT:
        pytest.skip("this processor's system call numbers are not listed")
    # Each instruction is a code, the instructions to skip if a test fails, and an operand.
    tests = {
        "io_uring": [(IF_EQUAL, 1, SYS_IO_URING_SETUP), (RETURN, 0, FAIL_WITH | errno.EPERM)],
        "direct_io": [
            (IF_EQUAL, 3, SYS_OPENAT[platform.machine()]),
            (LOAD, 0, 32),
            (IF_SET, 1, os.O_DIRECT),
            (RETURN, 0, FAIL_WITH | errno.EINVAL),
        ],
        "some_reads": [
            (IF_EQUAL, 3, SYS_PREAD[platform.machine()]),
            (LOAD, 0, 32),
            (IF_EQUAL, 1, DENIED_READ_BYTES),
            (RETURN, 0, FAIL_WITH | errno.EINVAL),
        ],
    }
    program = [(LOAD, 0, 0), *tests[missing], (RETURN, 0, ALLOW)]
    packed = b"".join(struct.pack("HBBI", code, 0, skip, k) for code, skip, k in program)
    instructions = ctypes.create_string_buffer(packed)
    header = struct.pack("HP", len(program), ctypes.addressof(instructions))

    def install():
        assert LIBC.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
        assert LIBC.prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), header) == 0

    command = [cli.binary, *map(str, arguments)]
    return subprocess.run(
        command, preexec_fn=install, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
