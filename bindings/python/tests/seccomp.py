"""Makes a system call fail on every thread of this process, for good. Use it in a child."""

import ctypes
import errno
import platform
import struct

from denials import (
    ALLOW,
    FAIL_WITH,
    IF_EQUAL,
    LOAD,
    PR_SET_NO_NEW_PRIVS,
    RETURN,
)
from machine import LIBC, SYS_IO_URING_SETUP

SYS_SECCOMP = {"x86_64": 317, "aarch64": 277}
SYS_PREAD = {"x86_64": 17, "aarch64": 67}
SET_MODE_FILTER = 1
ON_ALL_THREADS = 1


def deny_io_uring():
    _deny(SYS_IO_URING_SETUP, errno.EPERM)


def deny_pread(error):
    _deny(SYS_PREAD[platform.machine()], error)


def _deny(call, error):
    # Each instruction is a code, the instructions to skip if a test fails, and an operand.
    program = [
        (LOAD, 0, 0),
        (IF_EQUAL, 1, call),
        (RETURN, 0, FAIL_WITH | error),
        (RETURN, 0, ALLOW),
    ]
    packed = b"".join(struct.pack("HBBI", code, 0, skip, k) for code, skip, k in program)
    instructions = ctypes.create_string_buffer(packed)
    header = struct.pack("HP", len(program), ctypes.addressof(instructions))
    assert LIBC.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    numbers = (SYS_SECCOMP[platform.machine()], SET_MODE_FILTER, ON_ALL_THREADS)
    assert LIBC.syscall(*map(ctypes.c_long, numbers), header) == 0
