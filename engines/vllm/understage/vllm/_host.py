"""The release of vLLM that is supported, and the names in it that the plug-in relies on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._adapters.hosts import Host
from .._errors import UnsupportedError

FILE_ITERATORS = ("safetensors_weights_iterator", "multi_thread_safetensors_weights_iterator")
_MOE = "vllm.model_executor.layers.fused_moe"
_GRAPHS = {
    "vllm.compilation.breakable_cudagraph": (
        "BreakableCUDAGraphCapture.current",
        "eager_break_during_capture",
        "is_breakable_cudagraph_enabled",
    ),
    "vllm.utils.gpu_sync_debug": ("gpu_sync_allowed",),
}
_NAMES: dict[str, dict[str, tuple[str, ...]]] = {
    "loader": {
        "vllm.config.engram": ("model_has_engram_layers",),
        "vllm.model_executor.custom_op": ("op_registry_oot",),
        "vllm.model_executor.model_loader.default_loader": (
            *FILE_ITERATORS,
            "DefaultModelLoader._get_weights_iterator",
            "DefaultModelLoader._prepare_weights",
            "DefaultModelLoader.create_model",
            "DefaultModelLoader.reload_model",
        ),
    },
    "qwen": {
        "vllm.models.qwen4_exp.nvidia.ngram_embedding": (
            "Qwen4ExpPLEDiskOffloadEmbedding._copy",
            "Qwen4ExpPLEDiskOffloadEmbedding.bind_file_shards",
            "Qwen4ExpPLEDiskOffloadEmbedding.stage_rows",
            "stage_host_rows",
        ),
    },
    "engram": {
        **_GRAPHS,
        "vllm.models.deepseek_v41.nvidia.model": (
            "Engram._create_embedding",
            "Engram._init_staging",
            "Engram._ready_rows",
            "Engram.prepare_embeddings",
        ),
    },
    "experts": {
        **_GRAPHS,
        f"{_MOE}.config": ("fp8_w8a8_moe_quant_config",),
        f"{_MOE}.fused_moe": ("fused_experts",),
        f"{_MOE}.fused_moe_method_base": (
            "FusedMoEMethodBase.apply",
            "FusedMoEMethodBase.create_weights",
            "FusedMoEMethodBase.get_fused_moe_quant_config",
        ),
        f"{_MOE}.routed_experts": (
            "RoutedExperts._get_quant_method",
            "RoutedExperts.expert_map",
            "RoutedExperts.weight_loader",
        ),
        f"{_MOE}.runner.moe_runner": ("MoERunner.shared_experts",),
    },
}
VLLM = Host("vLLM", "0.35", _NAMES)


@contextmanager
def replacing_layer(replacement: Any) -> Iterator[None]:
    """Meanwhile, vLLM builds `replacement` wherever it would build that class's base."""
    from vllm.model_executor.custom_op import op_registry_oot

    name = replacement.__base__.__name__
    if name in op_registry_oot:
        raise UnsupportedError(
            f"another plug-in has replaced vLLM's {name} with {op_registry_oot[name].__name__}; "
            "leave it out of VLLM_PLUGINS"
        )
    # `register_oot` writes the same entry, but for good. A draft model must get vLLM's own class.
    op_registry_oot[name] = replacement
    try:
        yield
    finally:
        del op_registry_oot[name]
