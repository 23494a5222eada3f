"""Stand-ins for the four compiled CUDA kernels that `fused_experts` calls around its Triton one."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from vllm.model_executor.layers.fused_moe import fused_moe


def _group_by_expert(ids, experts, block, sorted_pairs, block_experts, padded_count, *_maps):
    ids = ids.flatten()
    # The real kernel counts in an array of this size, and checks nothing.
    assert 0 <= ids.min() <= ids.max() < experts < 1024
    sorted_pairs.fill_(len(ids))
    start = 0
    for expert in ids.unique().tolist():
        pairs = (ids == expert).nonzero().flatten()
        blocks = -(-len(pairs) // block)
        sorted_pairs[start * block :][: len(pairs)] = pairs
        block_experts[start : start + blocks] = expert
        start += blocks
    padded_count.fill_(start * block)


def _activate(activation, out, values):
    assert activation.value == "silu"
    gate, up = values.float().chunk(2, dim=-1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def _quantise(A, A_scale, quant_dtype, per_act_token_quant, block_shape):
    if quant_dtype is None:
        return A, None
    groups = A.float().unflatten(1, (-1, block_shape[1]))
    scales = groups.abs().amax(dim=-1, keepdim=True).clamp(min=1e-10) / 448
    return (groups / scales).to(quant_dtype).flatten(1), scales.squeeze(-1)


@contextmanager
def stand_ins():
    replacements = {
        "vllm._custom_ops.moe_align_block_size": _group_by_expert,
        "vllm._custom_ops.moe_sum": lambda pairs, out: torch.sum(pairs, dim=1, out=out),
        f"{fused_moe.__name__}.apply_moe_activation": _activate,
        f"{fused_moe.__name__}.moe_kernel_quantize_input": _quantise,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        yield
