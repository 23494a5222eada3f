"""Runs a benchmark's process under a memory limit that counts the page cache too.

Making a cgroup needs root, or a delegated one.
"""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

MIB = 1 << 20


@contextmanager
def _cgroup(mib: int) -> Iterator[Path]:
    """A new memory cgroup beneath this process's own. It has no limit if `mib` is 0."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    is_v1 = "memory" in own
    parent = f"/sys/fs/cgroup/memory{own['memory']}" if is_v1 else f"/sys/fs/cgroup{own['']}"
    folder = Path(parent) / f"understage-bench-{os.getpid()}"
    folder.mkdir()
    try:
        if mib:
            limit = folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")
            limit.write_text(str(mib * MIB))
        yield folder
    finally:
        folder.rmdir()


def run_limited(command: Sequence[str], mib: int) -> tuple[bytes, float] | None:
    """Its standard output and its peak MiB, or `None` if it was killed for its memory."""
    with _cgroup(mib) as folder:
        result = subprocess.run(
            command,
            stdout=subprocess.PIPE,
            preexec_fn=lambda: (folder / "cgroup.procs").write_text("0"),
        )
        peaks = [folder / "memory.max_usage_in_bytes", folder / "memory.peak"]
        peak = int(next(path for path in peaks if path.exists()).read_text())
    if result.returncode == -9:
        return None
    result.check_returncode()
    return result.stdout, peak / MIB


def drop_from_page_cache(path: str | Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def copy_uncached(source: Path, copy: Path) -> None:
    shutil.copyfile(source, copy)
    drop_from_page_cache(copy)
