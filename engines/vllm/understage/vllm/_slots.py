"""Sizes and opens a rank's engine for experts. Its slots are on the model's device."""

from __future__ import annotations

from typing import Any

import torch

from .. import _native
from .._adapters.reports import in_mib
from .._adapters.settings import Settings
from .._errors import CapacityError, ConfigError
from .._native import Checkpoint, Engine

# vLLM's kernel that groups tokens by expert takes no more experts, and to it a slot is an expert.
_MAX_SLOTS = 992


def open_for_experts(
    checkpoint: Checkpoint, settings: Settings, vllm_config: Any, own_experts: int, taken: int
) -> Engine:
    """A layer has up to `own_experts` on this rank, and the tables have `taken` bytes."""
    on_gpu = vllm_config.device_config.device_type == "cuda"
    experts = {"sharing": "layer", **settings.config["experts"]}
    experts.update(layout="packed", join_gate_up=True)
    config = {**settings.config, "backend": None, "rows": {"enabled": False}, "experts": experts}
    options: dict[str, Any] = {
        "config": config,
        "device": f"cuda:{torch.cuda.current_device()}" if on_gpu else "host",
        "_shares_cores": not on_gpu,
    }
    if settings.memory is not None:
        options["memory"] = settings.memory - taken
    elif settings.slots is None and "cache_mib" not in experts:
        # The other half is for vLLM's KV cache and activations.
        options["memory"] = max(1, _unused_bytes(vllm_config) // 2)

    try:
        pools = _native.plan(checkpoint, slots=settings.slots, **options).slot_pools
    except CapacityError as cause:
        if not taken or settings.memory is None:
            raise
        raise CapacityError(
            f"{cause}; that is for the experts, after the tables took {in_mib(taken)} of "
            "understage.memory"
        ) from None
    slots = settings.slots
    top_k = max(bank.top_k or 1 for bank in checkpoint.expert_banks)
    useful = max(min(own_experts, _MAX_SLOTS), top_k)
    if any(pool.slots > useful * len(pool.layers) for pool in pools):
        slots = useful
        pools = _native.plan(checkpoint, slots=slots, **options).slot_pools
    for pool in pools:
        if pool.slots > _MAX_SLOTS:
            raise ConfigError(
                f'experts.sharing is "pool" with {pool.slots} slots, expected at most '
                f"{_MAX_SLOTS} for vLLM's kernels"
            )
    return _native.open(checkpoint, slots=slots, **options)


def _unused_bytes(vllm_config: Any) -> int:
    """What this rank may still allocate, now that the dense weights are loaded."""
    host = _native.usable_host_bytes()
    if vllm_config.device_config.device_type == "cpu":
        if host is None:
            raise ConfigError("the free memory cannot be found; give understage.memory")
        return int(host // vllm_config.parallel_config.local_world_size)
    free, total = torch.cuda.mem_get_info()
    # An integrated GPU uses the host's memory, and its driver counts the page cache as taken.
    if host is not None and torch.cuda.get_device_properties().is_integrated:
        free = host
    return int(free - total * (1 - vllm_config.cache_config.gpu_memory_utilization))
