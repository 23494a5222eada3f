"""Chooses the number of slots for a user who has not."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from .._errors import CapacityError
from .._native import Checkpoint, plan

_MIB = 1 << 20


def free_mib(checkpoint: Checkpoint, folder: Path, device: torch.device) -> int:
    """Half of what the dense weights will leave. The rest is for caches and activations."""
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
    else:
        free = plan(checkpoint).usable_host_bytes or 0
    stored = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    dense = stored - sum(tensor.nbytes for tensor in checkpoint.external_tensors())
    return max(1, int(free - dense) // 2 // _MIB)


def most_slots(checkpoint: Checkpoint, limit: int, settings: dict[str, Any]) -> int:
    """The most, up to `limit`, that fit the settings. If none do it is 1, and opening says why."""

    def is_too_many(slots: int) -> bool:
        try:
            return plan(checkpoint, **{**settings, "slots": slots}).refusal is not None
        except CapacityError:
            return True

    fitting = 1
    while fitting < limit:
        middle = (fitting + limit + 1) // 2
        fitting, limit = (fitting, middle - 1) if is_too_many(middle) else (middle, limit)
    return fitting
