"""Measures what the process holds, for the core to divide the memory figure."""

from __future__ import annotations

import os

import torch

from .. import _native
from .._native import Checkpoint, _Config
from ._experts import MAX_THREADS
from ._skeleton import Skeleton


def divide(
    checkpoint: Checkpoint, config: _Config, skeleton: Skeleton, device: torch.device
) -> tuple[_Config, str]:
    """The engine's settings, and words for the rest of the figure."""
    held = _native._resident_bytes()
    if device.type == "cuda":
        held += torch.cuda.memory_reserved(device)
    return _native._divide_in_process(
        checkpoint,
        config,
        held_bytes=held,
        dense_bytes=_unloaded_bytes(skeleton.model),
        working_bytes=_scratch_bytes(skeleton),
        free_bytes=free_bytes(device),
    )


def free_bytes(device: torch.device) -> int | None:
    """This rank's part of what is free."""
    # An integrated GPU uses the host's memory, and its driver counts the page cache as taken.
    if device.type == "cuda" and not torch.cuda.get_device_properties(device).is_integrated:
        return int(torch.cuda.mem_get_info(device)[0])
    free = _native._free_host_bytes()
    return None if free is None else free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _unloaded_bytes(model: torch.nn.Module) -> int:
    tied = getattr(model, "all_tied_weights_keys", {})
    weights = model.state_dict().items()
    return sum(tensor.nbytes for name, tensor in weights if tensor.is_meta and name not in tied)


def _scratch_bytes(skeleton: Skeleton) -> int:
    projections = [each for claim in skeleton.banks for each in (claim.first, claim.down)]
    dtype = skeleton.model.dtype
    return MAX_THREADS * max((each.scratch_bytes(dtype) for each in projections), default=0)
