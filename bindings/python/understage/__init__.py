"""Serves n-gram table rows and routed experts from SSD into host or CUDA memory.

    rows = understage.open(checkpoint).gather(tokens, dtype="f32")  # [token, table, head, value]

Only `understage.transformers`, `understage.distributed` and the servers' plug-ins need torch.
"""

import importlib as _importlib
import typing as _typing

from ._errors import (
    BusyError,
    CancelledError,
    CapacityError,
    CheckpointError,
    ConfigError,
    DeviceError,
    DirectIoError,
    Error,
    InvalidRowError,
    ReadError,
    RequestError,
    SlotsBusyError,
    StoppedError,
    UnsupportedError,
)
from ._native import (
    Array,
    Checkpoint,
    Engine,
    Gate,
    Lease,
    Ticket,
    Waves,
    __version__,
    decode_matrix,
    open,
    plan,
    usable_host_bytes,
    verify_download,
)
from ._raw import Extent, RawBank, RawPlane, RawTable
from ._records import (
    DownloadReport,
    Durations,
    EngineInfo,
    ExpertBank,
    ExpertsRole,
    ExternalTensor,
    FileReport,
    LayerStats,
    MemoryPlan,
    Plane,
    RowsRole,
    SlotArray,
    SlotPool,
    StageProfile,
    Stats,
    Table,
)

__all__ = [
    "Array",
    "BusyError",
    "CancelledError",
    "CapacityError",
    "Checkpoint",
    "CheckpointError",
    "ConfigError",
    "DeviceError",
    "DirectIoError",
    "DownloadReport",
    "Durations",
    "Engine",
    "EngineInfo",
    "Error",
    "ExpertBank",
    "ExpertsRole",
    "Extent",
    "ExternalTensor",
    "FileReport",
    "Gate",
    "InvalidRowError",
    "LayerStats",
    "Lease",
    "MemoryPlan",
    "Plane",
    "RawBank",
    "RawPlane",
    "RawTable",
    "ReadError",
    "RequestError",
    "RowsRole",
    "SlotArray",
    "SlotPool",
    "SlotsBusyError",
    "StageProfile",
    "Stats",
    "StoppedError",
    "Table",
    "Ticket",
    "UnsupportedError",
    "Waves",
    "__version__",
    "decode_matrix",
    "open",
    "plan",
    "usable_host_bytes",
    "verify_download",
]

if _typing.TYPE_CHECKING:
    from . import distributed as distributed
    from . import llama_cpp as llama_cpp
    from . import transformers as transformers
else:

    def __getattr__(name: str) -> object:
        if name in ("distributed", "llama_cpp", "transformers"):
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
