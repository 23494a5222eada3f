"""What this machine can do, asked of the kernel, so that the program cannot excuse itself."""

import ctypes
import mmap
import os
import subprocess
from pathlib import Path

import numpy as np

LIBC = ctypes.CDLL(None, use_errno=True)
SYS_IO_URING_SETUP = 425
DECODER_FLAGS = {
    "scalar": set(),
    "avx2": {"avx2"},
    "avx512": {"avx512f", "avx512bw"},
    "neon": {"asimd"},
}


def has_io_uring():
    ring = LIBC.syscall(SYS_IO_URING_SETUP, 1, ctypes.create_string_buffer(120))
    if ring >= 0:
        os.close(ring)
    return ring >= 0


def has_direct_io(folder):
    path = folder / "probe"
    path.write_bytes(bytes(mmap.PAGESIZE))
    try:
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            return file.readinto(mmap.mmap(-1, mmap.PAGESIZE)) == mmap.PAGESIZE
    except OSError:
        return False


def has_decoder(name):
    return DECODER_FLAGS[name] <= set(Path("/proc/cpuinfo").read_text().split())


def is_in_memory(path):
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", path], text=True)
    return kind.strip() in ("tmpfs", "ramfs")


def bytes_read():
    """By this process and the children that it has waited for. None if the kernel does not say."""
    path = Path("/proc/self/io")
    lines = path.read_text().splitlines() if path.exists() else []
    counts = dict(line.split(": ") for line in lines)
    return int(counts.get("rchar", 0)) or None


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_pages(path):
    """One flag for each page of the file."""
    mapping = np.memmap(path, mode="r")
    flags = np.zeros(-(-mapping.size // mmap.PAGESIZE), np.uint8)
    start = ctypes.c_void_p(mapping.ctypes.data)
    length = ctypes.c_size_t(mapping.size)
    if LIBC.mincore(start, length, ctypes.c_void_p(flags.ctypes.data)) != 0:
        raise OSError(ctypes.get_errno(), "mincore failed")
    return (flags & 1).astype(bool)
