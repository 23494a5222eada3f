"""What vLLM needs of the experts' slots, which are on the model's device, and its room for them."""

from __future__ import annotations

from typing import Any

import torch

from .. import _native
from .._errors import ConfigError
from .._native import Checkpoint, Engine, _Config

# vLLM's kernel that groups tokens by expert takes no more experts, and to it a slot is an expert.
_MAX_SLOTS = 992


def config_for_experts(
    checkpoint: Checkpoint, config: _Config, vllm_config: Any, own_experts: int, rank: int | None
) -> _Config:
    """A layer has up to `own_experts` on this rank."""
    on_gpu = vllm_config.device_config.device_type == "cuda"
    top_k = max(bank.top_k or 1 for bank in checkpoint.expert_banks)
    return config.adapted(
        device=f"cuda:{torch.cuda.current_device()}" if on_gpu else "host",
        serves_tables=False,
        takes_arrays=True,
        is_pooled=False,
        max_slots=max(min(own_experts, _MAX_SLOTS), top_k),
        wants_all_cores=not on_gpu,
        rank=rank,
    )


def open_for_experts(checkpoint: Checkpoint, config: _Config) -> Engine:
    for pool in _native.plan(checkpoint, config=config).slot_pools:
        if pool.slots > _MAX_SLOTS:
            raise ConfigError(
                f'experts.sharing is "pool" with {pool.slots} slots, expected at most '
                f"{_MAX_SLOTS} for vLLM's kernels"
            )
    return _native.open(checkpoint, config=config)


def spare_bytes(vllm_config: Any) -> int:
    """What this rank may still allocate, or 0 if that cannot be found."""
    host = _native.usable_host_bytes()
    if vllm_config.device_config.device_type == "cpu":
        return int((host or 0) // vllm_config.parallel_config.local_world_size)
    free, total = torch.cuda.mem_get_info()
    # An integrated GPU uses the host's memory, and its driver counts the page cache as taken.
    if host is not None and torch.cuda.get_device_properties().is_integrated:
        free = host
    return max(0, int(free - total * (1 - vllm_config.cache_config.gpu_memory_utilization)))
