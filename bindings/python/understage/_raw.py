"""Where tables and experts lie in files of any format, for `Checkpoint.raw`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Extent:
    """`count` rows or experts that lie end to end from byte `offset` of a file."""

    path: str | os.PathLike[str]
    offset: int
    count: int


@dataclass(frozen=True)
class RawTable:
    """A table of equal rows. It has no hash, so it is read only by row id."""

    layer: int
    row_bytes: int
    extents: Sequence[Extent]
    encoding: str | None = None
    """Such as `bf16` or `Q8_0`. Without one, rows can be delivered only as `raw`."""
    scale: float | None = None
    """The table's one scale, which the encodings `e4m3` and `nvfp4` need."""


@dataclass(frozen=True)
class RawPlane:
    """A stretch of `nbytes` that every expert of a bank has."""

    name: str
    nbytes: int
    extents: Sequence[Extent]


@dataclass(frozen=True)
class RawBank:
    """One layer's routed experts."""

    layer: int
    planes: Sequence[RawPlane]
    top_k: int | None = None
