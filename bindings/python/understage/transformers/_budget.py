"""Chooses the expert settings that a user has left open."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from .._errors import CapacityError
from .._native import Checkpoint, plan

_MIB = 1 << 20


def with_slots(
    checkpoint: Checkpoint, folder: Path, settings: dict[str, Any], ranks: int
) -> dict[str, Any]:
    """The settings, with as many slots as fit unless they say how many."""
    if settings["slots"] is not None or not checkpoint.expert_banks:
        return settings
    configured = plan(checkpoint, config=settings["config"], device=settings["device"])
    if configured.slot_bytes:
        return settings
    if settings["cache_mib"] is None:
        if configured.device_name == "host":
            ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            free = (configured.usable_host_bytes or 0) // ranks_here
        else:
            free = torch.cuda.mem_get_info(configured.device_name)[0]
        # The other half is for the model's caches and activations.
        half = (free - _dense_bytes(checkpoint, folder)) // 2
        settings = {**settings, "cache_mib": max(1, half // _MIB)}
    experts = max(bank.experts for bank in checkpoint.expert_banks)
    return {**settings, "slots": _max_slots(checkpoint, -(-experts // ranks), settings)}


def _dense_bytes(checkpoint: Checkpoint, folder: Path) -> int:
    stored = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    return stored - sum(tensor.nbytes for tensor in checkpoint.external_tensors())


def _max_slots(checkpoint: Checkpoint, limit: int, settings: dict[str, Any]) -> int:
    """The most slots that fit, up to `limit`. If none fit it is 1, and opening then says why."""

    def fits(slots: int) -> bool:
        try:
            return plan(checkpoint, **{**settings, "slots": slots}).refusal is None
        except CapacityError:
            return False

    fitting = 1
    while fitting < limit:
        middle = (fitting + limit + 1) // 2
        if fits(middle):
            fitting = middle
        else:
            limit = middle - 1
    return fitting
