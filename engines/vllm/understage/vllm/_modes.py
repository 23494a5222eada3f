"""Refuses the modes of vLLM that cannot be served, and sets those that serving needs."""

from __future__ import annotations

import logging
from typing import Any

from vllm.platforms import current_platform

from .._adapters.hosts import refuse

# vLLM shows the messages of loggers under its own.
LOG = logging.getLogger("vllm.understage")
LEAVE_EXPERTS = 'with "experts": false in the understage settings, vLLM loads the experts itself'
LEAVE_TABLES = 'with "tables": false in the understage settings, vLLM loads the tables itself'


def check_modes(vllm_config: Any) -> None:
    parallel = vllm_config.parallel_config
    device = vllm_config.device_config.device_type
    strategy = vllm_config.load_config.safetensors_load_strategy
    refuse(
        {
            f"the device {device}": device not in ("cuda", "cpu"),
            "ROCm": current_platform.is_rocm(),
            f"--safetensors-load-strategy {strategy}": strategy not in (None, "lazy"),
            "--pipeline-parallel-size above 1": parallel.pipeline_parallel_size > 1,
            "--data-parallel-size above 1": parallel.data_parallel_size > 1,
            "--prefill-context-parallel-size above 1": parallel.prefill_context_parallel_size > 1,
            "--enable-dbo or --ubatch-size": parallel.use_ubatching,
            "--enable-sleep-mode": vllm_config.model_config.enable_sleep_mode,
            "--weight-transfer-config": vllm_config.weight_transfer_config is not None,
        }
    )


def prepare_for_tables(vllm_config: Any, is_qwen: bool) -> None:
    engram = vllm_config.engram_config
    extra = vllm_config.additional_config
    backend = extra.get("decode_backend", "auto") if isinstance(extra, dict) else "auto"
    refuse(
        {
            "peer_group_size in --engram-config": engram.peer_group_size > 0,
            "use_thp in --engram-config": engram.use_thp,
            f"decode_backend {backend} in --additional-config": backend != "auto",
        },
        LEAVE_TABLES,
    )
    engram.cpu_offload = False
    # This makes Qwen choose the class that we replace, and stage its rows before each step.
    engram.disk_offload = is_qwen


def check_modes_for_experts(vllm_config: Any) -> None:
    parallel = vllm_config.parallel_config
    backend = vllm_config.kernel_config.moe_backend
    slices_experts = parallel.tensor_parallel_size > 1 and not parallel.enable_expert_parallel
    refuse(
        {
            "--tensor-parallel-size above 1 without --enable-expert-parallel": slices_experts,
            "--enable-eplb": parallel.enable_eplb,
            "--enable-lora": vllm_config.lora_config is not None,
            f"--moe-backend {backend}": backend not in ("auto", "triton"),
        },
        LEAVE_EXPERTS,
    )


def limit_cuda_graphs(vllm_config: Any) -> None:
    """Engram and the experts read their ids on the host in mid-step, which no graph can hold.

    A breakable graph can stop for that, unless it is captured in the FULL mode.
    """
    from vllm.compilation.breakable_cudagraph import is_breakable_cudagraph_enabled

    speculative = vllm_config.speculative_config
    if speculative is not None:
        refuse({"enable_adaptive_verification": speculative.enable_adaptive_verification})
    compilation = vllm_config.compilation_config
    asked = compilation.cudagraph_mode
    modes = type(asked)
    if asked == modes.NONE:
        return
    can_break = is_breakable_cudagraph_enabled(compilation)
    compilation.cudagraph_mode = modes.PIECEWISE if can_break else modes.NONE
    if compilation.cudagraph_mode != asked:
        LOG.warning(
            "Understage reads from disk during a step, so cudagraph_mode is %s instead of %s%s",
            compilation.cudagraph_mode.name,
            asked.name,
            "" if can_break else "; VLLM_USE_BREAKABLE_CUDAGRAPH=1 allows PIECEWISE",
        )
