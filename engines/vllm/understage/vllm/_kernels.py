"""The products of one wave. A *pair* is a token and one of the experts that it is routed to.

Both functions take a row of `inputs`, a slot and a routing weight for each pair, and return each
pair's weighted output. The slots are on the host.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

from .._native import decode_matrix

# By vLLM's names. Unless a name ends in no_mul, the function applies to the gate.
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2_no_mul": lambda values: functional.relu(values).square(),
}


@dataclass(frozen=True)
class Matrices:
    """One projection in all of a layer's slots."""

    values: torch.Tensor
    """[slot, output, input]"""
    scales: torch.Tensor | None
    block: tuple[int, int] | None

    def decoded(self, slot: int, dtype: torch.dtype) -> torch.Tensor:
        if self.scales is None or self.block is None:
            return self.values[slot]
        # The core writes no float16.
        written = dtype if dtype == torch.bfloat16 else torch.float32
        out = torch.empty_like(self.values[slot], dtype=written)
        decode_matrix(
            self.values[slot],
            self.scales[slot].float(),
            out=out,
            code_encoding="e4m3",
            scale_encoding="f32",
            block=self.block,
            threads=torch.get_num_threads(),
        )
        return out.to(dtype)


def in_triton(
    first: Matrices,
    down: Matrices,
    activation: Any,
    inputs: torch.Tensor,
    slots: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """For a GPU: vLLM's kernels take the slots for experts, and each pair for a token."""
    quantisation = None
    if first.scales is not None and down.scales is not None and first.block is not None:
        quantisation = fp8_w8a8_moe_quant_config(
            first.scales.float(), down.scales.float(), block_shape=list(first.block)
        )
    return fused_experts(
        inputs,
        first.values,
        down.values,
        weights.unsqueeze(1),
        slots.to(inputs.device, torch.int32, non_blocking=True).unsqueeze(1),
        activation=activation,
        quant_config=quantisation,
    )


def in_torch(
    first: Matrices,
    down: Matrices,
    activation: Any,
    inputs: torch.Tensor,
    slots: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """For the CPU, where vLLM's own kernels want their weights repacked."""
    activate = ACTIVATIONS[activation.value]
    outputs = torch.empty_like(inputs)
    for slot in slots.unique().tolist():
        pairs = slots == slot
        inner = functional.linear(inputs[pairs], first.decoded(slot, inputs.dtype))
        if activation.is_gated:
            gate, up = inner.chunk(2, dim=-1)
            inner = activate(gate) * up
        else:
            inner = activate(inner)
        outputs[pairs] = functional.linear(inner, down.decoded(slot, inputs.dtype))
    return (outputs * weights.unsqueeze(1)).to(inputs.dtype)
