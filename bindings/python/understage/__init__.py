"""Serves n-gram table rows and routed experts from SSD into host or CUDA memory.

    rows = understage.open(checkpoint).gather(tokens, dtype="f32")  # [token, table, head, value]

Only `understage.transformers` and `understage.distributed` need torch.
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
    StoppedError,
    UnsupportedError,
)
from ._native import Array, Checkpoint, Engine, Gate, Lease, Ticket, Waves, __version__, open, plan
from ._records import (
    Durations,
    EngineInfo,
    ExpertBank,
    ExternalTensor,
    MemoryPlan,
    Plane,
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
    "Durations",
    "Engine",
    "EngineInfo",
    "Error",
    "ExpertBank",
    "ExternalTensor",
    "Gate",
    "InvalidRowError",
    "Lease",
    "MemoryPlan",
    "Plane",
    "ReadError",
    "RequestError",
    "StageProfile",
    "Stats",
    "StoppedError",
    "Table",
    "Ticket",
    "UnsupportedError",
    "Waves",
    "__version__",
    "open",
    "plan",
]

if _typing.TYPE_CHECKING:
    from . import distributed as distributed
    from . import transformers as transformers
else:

    def __getattr__(name: str) -> object:
        if name in ("distributed", "transformers"):
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
