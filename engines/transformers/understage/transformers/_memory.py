"""Tells the core what the model and its requests will take, for it to hold the memory figure."""

from __future__ import annotations

import os
from typing import Any

import torch

from .. import _native
from .._native import Checkpoint, Engine, _Config
from ._experts import MAX_THREADS
from ._skeleton import Skeleton

# A pass with fewer takes too little memory to be worth measuring.
_PROMPT_TOKENS = 32
# Enough for the shapes of a batch's decode step, which repeat.
_KEPT_KERNELS = 64


def divide(
    checkpoint: Checkpoint, config: _Config, skeleton: Skeleton, device: torch.device
) -> tuple[_Config, str]:
    """The engine's settings, and words for the rest of the figure."""
    on_gpu = None
    if device.type == "cuda":
        on_gpu = _native._resident_bytes() + torch.cuda.memory_reserved(device), free_bytes(device)
    return _native._divide_in_process(
        checkpoint,
        config,
        dense_bytes=_unloaded_bytes(skeleton.model),
        working_bytes=_scratch_bytes(skeleton),
        on_gpu=on_gpu,
    )


def _limit_kernel_caches() -> None:
    """torch keeps oneDNN's code for the last 1,024 shapes of product, at about 0.6 MiB each.

    A prompt gives nearly every expert another number of rows, so one long prompt would fill that
    cache, and the slots would lose its memory for good. torch has no call for the size. Its own
    cache and oneDNN's each read a variable at the first product.
    """
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_KEPT_KERNELS))


def guard_requests(skeleton: Skeleton, engine: Engine) -> None:
    """Has a pass fail with `CapacityError` if the memory cannot hold it, before it is computed."""
    _limit_kernel_caches()

    def before(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        tokens = _input_shape(arguments, keywords).numel()
        if tokens >= _PROMPT_TOKENS:
            engine._check_room(tokens * _bytes_per_token(model, not keywords.get("logits_to_keep")))

    def after(_model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], _: Any) -> None:
        # Even a short prompt may follow a request whose long context has been freed since.
        shape = _input_shape(arguments, keywords)
        if shape.numel() >= _PROMPT_TOKENS or shape[-1] > 1:
            _native._release_free_heap()

    model = skeleton.model
    model.register_forward_pre_hook(torch.compiler.disable(before), with_kwargs=True)
    model.register_forward_hook(torch.compiler.disable(after), with_kwargs=True)
    # That estimate errs low, and a context also grows as it is generated.
    check = torch.compiler.disable(lambda *_: engine._check_room(0))
    for claim in skeleton.banks:
        model.get_submodule(claim.name).register_forward_pre_hook(check)


def follow_passes(model: torch.nn.Module, engine: Engine, name: str) -> None:
    """Tells the core when each pass begins and ends, for `understage top` and the closing line."""

    def begin(_model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        shape = _input_shape(arguments, keywords)
        engine._begin_pass(shape.numel(), shape[-1] > 1)

    engine._monitor(name, "transformers")
    model.register_forward_pre_hook(torch.compiler.disable(begin), with_kwargs=True)
    end = torch.compiler.disable(lambda *_: engine._end_pass())
    model.register_forward_hook(end, always_call=True)


def _input_shape(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> torch.Size:
    """The sequences of a pass, and the tokens of each."""
    ids = arguments[0] if arguments else keywords.get("input_ids")
    if isinstance(ids, torch.Tensor):
        return ids.shape
    embeddings = keywords.get("inputs_embeds")
    return torch.Size([0]) if embeddings is None else embeddings.shape[:-1]


def _bytes_per_token(model: Any, keeps_logits: bool) -> int:
    """The keys and values that a prompt's token adds, and one layer's intermediate results."""
    config = model.config.get_text_config()

    def size(name: str, default: int = 0) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) else default

    width, heads = size("hidden_size"), max(size("num_attention_heads"), 1)
    kinds = getattr(config, "layer_types", None) or ["attention"] * size("num_hidden_layers")
    layers = sum(kind in ("attention", "full_attention") for kind in kinds)
    plain = 2 * size("num_key_value_heads", heads) * size("head_dim", width // heads)
    working = width * (2 * size("num_experts_per_tok", 1) + 8)
    logits = size("vocab_size") if keeps_logits else 0
    return (layers * size("kv_lora_rank", plain) + working + logits) * int(model.dtype.itemsize)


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
