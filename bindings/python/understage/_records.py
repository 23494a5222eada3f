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
class ExpertsRole:
    """A tensor is served as one plane of a layer's experts."""

    layer: int
    chunk_experts: bool
    plane: int
    """An index into the bank's planes."""
    expert: int | None
    """The expert, if the tensor holds only one of several."""


@dataclass(frozen=True)
class RowsRole:
    """A tensor, or a part of it, is served as consecutive rows of a table."""

    table: int
    table_row: int
    """The first row's id in the table."""
    tensor_row: int
    """That row's index in the tensor."""
    rows: int


@dataclass(frozen=True)
class FileReport:
    """One file of a download."""

    path: Path
    verdict: str
    """`match` or `no_record` if it is good. Else `mismatch`, `holes`, `damaged` or `unreadable`."""
    problems: tuple[str, ...]
    """What is wrong with it. It is empty unless the file is bad."""
    nbytes: int
    hole_bytes: int
    sha256: str | None
    recorded_sha256: str | None
    """The digest that it was compared with."""
    recorded_in: Path | None


@dataclass(frozen=True)
class DownloadReport:
    """What `verify_download` found."""

    is_whole: bool
    """Whether no file is bad. That includes files with no digest to compare with."""
    files: tuple[FileReport, ...]
    """Every weights file, and each other file that has a recorded digest or is bad."""


@dataclass(frozen=True)
class SlotPool:
    """The slots of one layer, or those that several layers share."""

    layers: tuple[int, ...]
    chunk_experts: bool
    slots: int
    spare_slots: int
    """How many are kept free for misses and hints. One acquire may hold all the others."""
    slot_bytes: int
    """The memory of one slot."""
    layout: str
    """`packed` or `padded`. Padded slots have no arrays; use `Lease.planes`."""


@dataclass(frozen=True)
class SlotArray:
    """One plane of all the packed slots of a layer or of a pool."""

    layers: tuple[int, ...]
    chunk_experts: bool
    name: str
    """Its key in `Engine.slot_arrays`."""
    slots: int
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
    slot_pools: tuple[SlotPool, ...]
    slot_arrays: tuple[SlotArray, ...]
    """What the `slot_memory` of `open` must hold, in its order."""


@dataclass(frozen=True)
class EngineInfo:
    """The modes that an engine is using, and its memory."""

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
    """Files that look partly downloaded, fallbacks taken, and placement that failed."""
    slot_pools: tuple[SlotPool, ...]
    mirrors: tuple[Path, ...]
    """The mirrors' files that share the reads now."""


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
    useful_bytes: int
    """The bytes of the rows and experts that were fetched, without padding or gaps."""
    read_errors: int
    """Reads that failed for good."""
    read_retries: int
    direct_io_fallbacks: int
    """Files that went over to the page cache after the engine opened."""
    failed_requests: int
    """Admitted requests that ended in an error other than a cancellation."""
    row_stall_ns: int
    """How long callers have waited for rows, summed over the threads."""
    expert_stall_ns: int
    """The same for experts, waves included."""
    row_evictions: int
    expert_evictions: int
    row_hints_used: int
    """Entries of the row cache that a hint read, and a request then used."""
    row_hints_wasted: int
    expert_hints_used: int
    """Experts that a hint read, and an acquire then used."""
    expert_hints_wasted: int
    hints_dropped: int
    """Hints that were dropped at the call: too many were waiting, or there is no row cache."""
    rows_from_disk_cache: int
    disk_cache_bad_records: int
    disk_cache_bytes_written: int
    disk_cache_dropped: int
    """N-grams that the disk cache could not write in time."""
    mirror_bytes_read: int
    """The part of `bytes_read` that came from mirrors."""
    mirrors_dropped: int
    """Files that failed or changed, and whose other copies are read instead."""
    device_expert_pairs: int
    """Under llama.cpp: the pairs of a token and one of its experts that a GPU computed."""
    host_expert_pairs: int
    """Those that the CPU computed."""
    expert_uploads: int
    """Under llama.cpp: experts that were copied to a GPU."""
    expert_replacements: int
    """Experts that `prefer_resident` replaced with ones in memory."""


@dataclass(frozen=True)
class LayerStats:
    """One layer's share of `Stats.expert_requests` and `Stats.expert_misses`."""

    layer: int
    chunk_experts: bool
    requests: int
    misses: int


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
