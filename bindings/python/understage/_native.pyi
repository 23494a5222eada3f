from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from types import GenericAlias
from typing import Any, Generic, Literal, Protocol, TypedDict, TypeVar, final, overload

from typing_extensions import Self, TypeAlias, Unpack

from ._records import EngineInfo, ExpertBank, ExternalTensor, MemoryPlan, StageProfile, Stats, Table

__all__ = [
    "Array",
    "Checkpoint",
    "Engine",
    "Gate",
    "Lease",
    "Ticket",
    "Waves",
    "__version__",
    "open",
    "plan",
]
__version__: str

class _Tensor(Protocol):
    def __dlpack_device__(self) -> tuple[int, int]: ...

_Out = TypeVar("_Out", bound=_Tensor)
_Result_co = TypeVar("_Result_co", covariant=True)
_Path: TypeAlias = str | PathLike[str]
_Integers: TypeAlias = _Tensor | Sequence[int] | Sequence[_Integers]
_Dtype: TypeAlias = Literal["f32", "bf16", "raw"]
_Priority: TypeAlias = Literal["decode", "prefill"]
# A stream of torch or CuPy, anything with `__cuda_stream__`, or a handle.
_Stream: TypeAlias = object

class _Settings(TypedDict, total=False):
    config: _Path | Mapping[str, Any] | None
    # "host", "cpu", "cuda", "cuda:N", or a torch.device.
    device: object
    backend: str | None
    pipeline: _Path | None
    slots: int | None
    cache_mib: int | None
    policy: str | None

def open(
    checkpoint: _Path | Checkpoint,
    *,
    progress: Callable[[int, int], object] | None = None,
    **settings: Unpack[_Settings],
) -> Engine: ...
def plan(checkpoint: _Path | Checkpoint, **settings: Unpack[_Settings]) -> MemoryPlan: ...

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
    def __new__(cls, path: _Path) -> Self: ...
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
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...

@final
class Lease:
    @property
    def ids(self) -> tuple[int, ...]: ...
    @property
    def slots(self) -> tuple[int, ...]: ...
    def planes(self, expert: int) -> dict[str, Array]: ...
    def release(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Waves:
    @property
    def resident(self) -> tuple[int, ...]: ...
    def close(self) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Lease: ...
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
    ) -> Lease: ...
    def submit_acquire(
        self,
        layer: int,
        ids: _Integers,
        *,
        stream: _Stream | None = None,
        priority: _Priority | None = None,
        chunk_experts: bool = False,
    ) -> Ticket[Lease]: ...
    def waves(
        self,
        layer: int,
        ids: _Integers,
        *,
        stream: _Stream | None = None,
        priority: _Priority | None = None,
        chunk_experts: bool = False,
    ) -> Waves: ...
    def hint_experts(self, layer: int, ids: _Integers, *, chunk_experts: bool = False) -> None: ...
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
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
