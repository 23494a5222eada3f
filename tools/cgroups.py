"""Runs processes under a memory limit that counts the page cache too, and on a slower disk.

Making a cgroup needs root, or a delegated one.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20


@dataclass
class DiskLimit:
    """For the drive that holds a file."""

    file: str | Path
    bytes_per_second: int
    reads_per_second: int | None = None

    def drive(self) -> str:
        number = os.stat(self.file).st_dev
        folder = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
        whole = folder.parent if (folder / "partition").exists() else folder
        return (whole / "dev").read_text().strip()


@dataclass
class Cgroup:
    """In version 1, each controller has a folder of its own. The first is for memory."""

    folders: list[Path]

    def enter(self) -> None:
        """For `preexec_fn`."""
        for folder in self.folders:
            (folder / "cgroup.procs").write_text("0")

    def peak_mib(self) -> float:
        peaks = [self.folders[0] / name for name in ("memory.max_usage_in_bytes", "memory.peak")]
        return int(next(path for path in peaks if path.exists()).read_text()) / MIB


@contextmanager
def cgroup(mib: int, disk: DiskLimit | list[DiskLimit] | None = None) -> Iterator[Cgroup]:
    """A new one beneath this process's own. It has no limit on memory if `mib` is 0."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    is_v1 = "memory" in own
    controllers = ["memory", *(["blkio"] if disk else [])] if is_v1 else [""]
    name = f"understage-{uuid.uuid4().hex}"
    folders = [Path(f"/sys/fs/cgroup/{each}{own[each]}") / name for each in controllers]
    with ExitStack() as made:
        for folder in folders:
            folder.mkdir()
            made.callback(folder.rmdir)
        if mib:
            limit = folders[0] / ("memory.limit_in_bytes" if is_v1 else "memory.max")
            limit.write_text(str(mib * MIB))
        for each in [disk] if isinstance(disk, DiskLimit) else disk or []:
            for unit, rate in (("bps", each.bytes_per_second), ("iops", each.reads_per_second)):
                file = f"blkio.throttle.read_{unit}_device" if is_v1 else "io.max"
                key = "" if is_v1 else f"r{unit}="
                if rate:
                    (folders[-1] / file).write_text(f"{each.drive()} {key}{rate}")
        yield Cgroup(folders)


def run_limited(
    command: Sequence[str], mib: int, disk: DiskLimit | list[DiskLimit] | None = None
) -> tuple[bytes, float] | None:
    """Its standard output and its peak MiB, or `None` if it was killed for its memory."""
    with cgroup(mib, disk) as group:
        result = subprocess.run(command, stdout=subprocess.PIPE, preexec_fn=group.enter)
        peak_mib = group.peak_mib()
    if result.returncode == -9:
        return None
    result.check_returncode()
    return result.stdout, peak_mib


def drop_from_page_cache(path: str | Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def copy_uncached(source: Path, copy: Path) -> None:
    shutil.copyfile(source, copy)
    drop_from_page_cache(copy)
