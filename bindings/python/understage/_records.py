"""What checkpoints and engines report. Later releases may add fields."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Table:
    """One layer's n-gram table."""

    layer: int
    rows: int
    heads: int
    width: int
    """Values in a row."""
    encoding: str
    vocab_size: int
    history: int
    """How many preceding tokens a position's rows depend on."""


@dataclass(frozen=True)
class Plane:
    """One projection of each expert of a layer, or one of its scales."""

    name: str
    """`gate`, `up`, `down` or `gate_up`. A scale's adds a suffix, such as `_scale`."""
    tensor: str
    """Its name in the checkpoint: expert 0's, if each has its own."""
    encoding: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class ExpertBank:
    """The routed experts of one layer."""

    layer: int
    experts: int
    top_k: int | None
    expert_bytes: int
    planes: tuple[Plane, ...]


@dataclass(frozen=True)
class ExternalTensor:
    """A tensor that is served from its file, and that the application must not load."""

    name: str
    path: Path
    offset: int
    nbytes: int


@dataclass(frozen=True)
class MemoryPlan:
    """What an engine would allocate."""

    host: dict[str, int]
    """Bytes by purpose. The purposes are for people, and may change."""
    device: dict[str, int]
    device_name: str
    """`host` or `cuda:N`."""
    slot_bytes: int
    """The expert slots' share of the host's or the device's bytes."""
    usable_host_bytes: int | None
    """The most host bytes that a plan may have on this machine now, if that is known."""
    refusal: str | None
    """Why the plan is over a budget or over that limit, if it is."""


@dataclass(frozen=True)
class EngineInfo:
    """What an engine settled on when it opened."""

    pipeline: str
    device: str
    backend: str
    reader: str
    direct_io: bool
    decoder: str
    numa_node: int
    host_bytes: int
    device_bytes: int
    cache_bytes: int
    """The row cache's share of the host bytes."""
    warnings: tuple[str, ...]
    """Fallbacks taken, and placement that failed."""


@dataclass(frozen=True)
class Stats:
    """Totals since an engine opened."""

    reads: int
    bytes_read: int
    rows_from_cache: int
    expert_requests: int
    """Experts acquired. Repeats within one acquire count once."""
    expert_misses: int
    """Those that were neither in a slot nor on their way to one."""
    expert_staging_hits: int
    """Misses that needed no read of their own."""
    experts_read: int
    keep_alive_reads: int


@dataclass(frozen=True)
class Durations:
    """A summary of `count` samples, in seconds."""

    count: int
    mean: float
    p50: float
    p99: float


@dataclass(frozen=True)
class StageProfile:
    """One actor's times. A sample is a batch, an acquire or an expert."""

    actor: str
    wait: Durations
    service: Durations
