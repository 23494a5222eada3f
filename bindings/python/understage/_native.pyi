from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from os import PathLike
from types import GenericAlias
from typing import Any, Generic, Literal, Protocol, TypedDict, TypeVar, final, overload

from typing_extensions import Self, TypeAlias, Unpack

from ._raw import RawBank, RawTable
from ._records import (
    DownloadReport,
    EngineInfo,
    ExpertBank,
    ExpertsRole,
    ExternalTensor,
    LayerStats,
    MemoryPlan,
    RowsRole,
    StageProfile,
    Stats,
    Table,
)

__all__ = [
    "Array",
    "Checkpoint",
    "Engine",
    "Gate",
    "Lease",
    "Ticket",
    "Waves",
    "__version__",
    "decode_matrix",
    "open",
    "plan",
    "usable_host_bytes",
    "verify_download",
]
__version__: str

class _Tensor(Protocol):
    def __dlpack_device__(self) -> tuple[int, int]: ...

class _File(Protocol):
    def fileno(self) -> int: ...

_Out = TypeVar("_Out", bound=_Tensor)
_Result_co = TypeVar("_Result_co", covariant=True)
_Path: TypeAlias = str | PathLike[str]
_Integers: TypeAlias = _Tensor | Sequence[int] | Sequence[_Integers]
_Dtype: TypeAlias = Literal["f32", "bf16", "raw"]
_Priority: TypeAlias = Literal["decode", "prefill"]
# A stream of torch or CuPy, anything with `__cuda_stream__`, or a handle.
_Stream: TypeAlias = object

class _Settings(TypedDict, total=False):
    config: _Path | Mapping[str, Any] | _Config | None
    # Bytes, or a size such as "8GiB".
    memory: int | str | None
    # "host", "cpu", "cuda", "cuda:N", or a torch.device.
    device: object
    backend: str | None
    pipeline: _Path | None
    mirror: _Path | Sequence[_Path] | None
    prefer_resident: str | float | None
    slots: int | None
    cache_mib: int | None
    policy: str | None
    disk_cache: _Path | None
    disk_cache_size: int | str | None

def open(
    checkpoint: _Path | Checkpoint,
    *,
    progress: Callable[[int, int], object] | None = None,
    slot_memory: Sequence[_Tensor] | None = None,
    **settings: Unpack[_Settings],
) -> Engine: ...
def plan(checkpoint: _Path | Checkpoint, **settings: Unpack[_Settings]) -> MemoryPlan: ...
def _config_to_toml(mapping: Mapping[str, Any]) -> str: ...

@final
class _Config:
    def __new__(cls, **settings: Unpack[_Settings]) -> _Config: ...
    @property
    def memory(self) -> int | None: ...
    @property
    def device(self) -> str: ...
    @property
    def preference_notice(self) -> str | None: ...
    def refuse(self, keys: Sequence[str], reason: str) -> None: ...
    def adapted(
        self,
        *,
        device: str | None = None,
        serves_tables: bool = True,
        serves_experts: bool = True,
        takes_arrays: bool = False,
        is_pooled: bool = True,
        max_slots: int | None = None,
        wants_all_cores: bool = False,
        rank: int | None = None,
    ) -> _Config: ...

def _divide_in_server(
    checkpoint: Checkpoint, configs: Sequence[_Config], spare_bytes: int
) -> list[_Config]: ...
def _divide_in_process(
    checkpoint: Checkpoint,
    config: _Config,
    *,
    dense_bytes: int,
    working_bytes: int,
    on_gpu: tuple[int, int | None] | None,
) -> tuple[_Config, str]: ...
def _prefer_resident(
    engine: Engine, layer: int, scores: list[float], weights: list[float], choices: list[int]
) -> list[int]: ...
def _release_free_heap() -> None: ...
def _free_host_bytes() -> int | None: ...
def _resident_bytes() -> int: ...
def _describe_totals(engines: Sequence[Engine]) -> str: ...
def decode_matrix(
    codes: _Tensor,
    scales: _Tensor,
    *,
    out: _Tensor,
    code_encoding: str,
    scale_encoding: str,
    block: tuple[int, int],
    multiplier: float = 1.0,
    divisor: float = 1.0,
    threads: int = 1,
) -> None: ...
def _decode_stacked(matrices: Sequence[tuple[Any, ...]], out: _Tensor, threads: int) -> None: ...
def usable_host_bytes() -> int | None: ...
def verify_download(
    checkpoint: _Path,
    *,
    sha256sums: _Path | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> DownloadReport: ...

@final
class Array:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def address(self) -> int: ...
    def as_bytes(self) -> Array: ...
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any: ...

@final
class Checkpoint:
    def __new__(cls, path: _Path, *, table: _Path | None = None) -> Self: ...
    @staticmethod
    def raw(
        *, tables: Iterable[RawTable] | None = None, banks: Iterable[RawBank] | None = None
    ) -> Checkpoint: ...
    @property
    def family(self) -> str: ...
    @property
    def tables(self) -> tuple[Table, ...]: ...
    @property
    def expert_banks(self) -> tuple[ExpertBank, ...]: ...
    @property
    def chunk_banks(self) -> tuple[ExpertBank, ...]: ...
    @property
    def notes(self) -> tuple[str, ...]: ...
    @property
    def companion_tensors(self) -> tuple[str, ...]: ...
    def roles_of(self, tensor: str) -> tuple[ExpertsRole | RowsRole, ...]: ...
    def external_tensors(self) -> tuple[ExternalTensor, ...]: ...
    def row_ids(
        self,
        tokens: _Integers,
        *,
        history: _Integers | None = None,
        mask: _Integers | None = None,
        table: int = 0,
    ) -> Array: ...
    def verify(self) -> None: ...

@final
class Ticket(Generic[_Result_co]):
    def result(self, timeout: float | None = None) -> _Result_co: ...
    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    def __await__(self) -> Generator[Any, None, _Result_co]: ...
    @property
    def _wakers(self) -> list[Callable[[], None]]: ...
    def _completion_fd(self) -> _File | None: ...
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...

@final
class Lease:
    @property
    def ids(self) -> tuple[int, ...]: ...
    @property
    def slots(self) -> tuple[int, ...]: ...
    def slot_of(self, expert: int) -> int | None: ...
    def planes(self, expert: int) -> dict[str, Array]: ...
    def release(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Waves:
    @property
    def resident(self) -> tuple[int, ...]: ...
    def try_next(self, timeout: float) -> Lease | None: ...
    def close(self) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Lease: ...
    def __aiter__(self) -> Self: ...
    async def __anext__(self) -> Lease: ...
    async def __aenter__(self) -> Self: ...
    async def __aexit__(self, *_exception: object) -> None: ...
    @property
    def _wakers(self) -> list[Callable[[], None]]: ...
    def _completion_fd(self) -> _File | None: ...
    def _give_up(self) -> bool: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Gate:
    @property
    def late_tokens(self) -> Array: ...
    @property
    def waits_on_gpu(self) -> bool: ...
    def record(self, out: _Tensor, *, stream: _Stream | None = None) -> None: ...
    def submit(
        self,
        tokens: _Integers,
        *,
        history: _Integers | None = None,
        mask: _Integers | None = None,
        late: bool = False,
        stream: _Stream | None = None,
    ) -> None: ...
    def check(self) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Engine:
    @property
    def checkpoint(self) -> Checkpoint: ...
    @property
    def info(self) -> EngineInfo: ...
    def stats(self) -> Stats: ...
    def layer_stats(self) -> tuple[LayerStats, ...]: ...
    def profile(self) -> tuple[StageProfile, ...]: ...
    @overload
    def gather(
        self,
        tokens: _Integers,
        *,
        history: _Integers | None = None,
        mask: _Integers | None = None,
        tables: _Integers | None = None,
        heads: _Integers | None = None,
        dtype: _Dtype | None = None,
        out: None = None,
        stream: None = None,
        priority: _Priority | None = None,
    ) -> Array: ...
    @overload
    def gather(
        self,
        tokens: _Integers,
        *,
        history: _Integers | None = None,
        mask: _Integers | None = None,
        tables: _Integers | None = None,
        heads: _Integers | None = None,
        dtype: _Dtype | None = None,
        out: _Out,
        stream: _Stream | None = None,
        priority: _Priority | None = None,
    ) -> _Out: ...
    @overload
    def submit_gather(
        self,
        tokens: _Integers,
        *,
        history: _Integers | None = None,
        mask: _Integers | None = None,
        tables: _Integers | None = None,
        heads: _Integers | None = None,
        dtype: _Dtype | None = None,
        out: None = None,
        stream: None = None,
        priority: _Priority | None = None,
    ) -> Ticket[Array]: ...
    @overload
    def submit_gather(
        self,
        tokens: _Integers,
        *,
        history: _Integers | None = None,
        mask: _Integers | None = None,
        tables: _Integers | None = None,
        heads: _Integers | None = None,
        dtype: _Dtype | None = None,
        out: _Out,
        stream: _Stream | None = None,
        priority: _Priority | None = None,
    ) -> Ticket[_Out]: ...
    def hint_gather(
        self,
        tokens: _Integers,
        *,
        history: _Integers | None = None,
        mask: _Integers | None = None,
        tables: _Integers | None = None,
        heads: _Integers | None = None,
    ) -> None: ...
    @overload
    def rows(
        self,
        ids: _Integers,
        *,
        table: int = 0,
        dtype: _Dtype | None = None,
        out: None = None,
        stream: None = None,
        priority: _Priority | None = None,
    ) -> Array: ...
    @overload
    def rows(
        self,
        ids: _Integers,
        *,
        table: int = 0,
        dtype: _Dtype | None = None,
        out: _Out,
        stream: _Stream | None = None,
        priority: _Priority | None = None,
    ) -> _Out: ...
    @overload
    def submit_rows(
        self,
        ids: _Integers,
        *,
        table: int = 0,
        dtype: _Dtype | None = None,
        out: None = None,
        stream: None = None,
        priority: _Priority | None = None,
    ) -> Ticket[Array]: ...
    @overload
    def submit_rows(
        self,
        ids: _Integers,
        *,
        table: int = 0,
        dtype: _Dtype | None = None,
        out: _Out,
        stream: _Stream | None = None,
        priority: _Priority | None = None,
    ) -> Ticket[_Out]: ...
    def hint_rows(self, ids: _Integers, *, table: int = 0) -> None: ...
    def acquire(
        self,
        layer: int,
        ids: _Integers,
        *,
        slots_out: _Tensor | None = None,
        stream: _Stream | None = None,
        priority: _Priority | None = None,
        chunk_experts: bool = False,
        wait_for_slots: bool = False,
    ) -> Lease: ...
    def submit_acquire(
        self,
        layer: int,
        ids: _Integers,
        *,
        stream: _Stream | None = None,
        priority: _Priority | None = None,
        chunk_experts: bool = False,
        wait_for_slots: bool = False,
    ) -> Ticket[Lease]: ...
    def waves(
        self,
        layer: int,
        ids: _Integers,
        *,
        stream: _Stream | None = None,
        priority: _Priority | None = None,
        chunk_experts: bool = False,
        wait_for_slots: bool = False,
        in_landing_order: bool = False,
        borrow_pool: bool = False,
    ) -> Waves: ...
    def hint_experts(self, layer: int, ids: _Integers, *, chunk_experts: bool = False) -> None: ...
    def look_ahead(self, layer: int, ids: _Integers, *, chunk_experts: bool = False) -> None: ...
    def resident(
        self, layer: int, ids: _Integers | None = None, *, chunk_experts: bool = False
    ) -> tuple[int, ...]: ...
    def resize_slots(self, memory: int | str) -> int: ...
    @property
    def slot_bytes(self) -> int: ...
    def _check_room(self, bytes: int) -> None: ...
    def _describe_share(self) -> str: ...
    def _monitor(self, model: str, host: str) -> None: ...
    def _begin_pass(self, tokens: int, is_prompt: bool) -> None: ...
    def _end_pass(self) -> None: ...
    def _verdict(self) -> str | None: ...
    def slot_arrays(self, layer: int, *, chunk_experts: bool = False) -> dict[str, Array]: ...
    def gate(
        self,
        max_tokens: int,
        *,
        table: int = 0,
        dtype: _Dtype = "f32",
        heads: _Integers | None = None,
        timeout: float | None = None,
        fill_before_launch: bool = False,
    ) -> Gate: ...
    def verify(self) -> None: ...
    def _check_files(self) -> None: ...
    def shutdown(self) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
