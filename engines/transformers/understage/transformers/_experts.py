"""Our entry on transformers' registry of expert implementations.

It has the arithmetic of `grouped_mm`, with the stock module's own gate function, biases and norm.
Only the matrices come from the engine.
"""

from __future__ import annotations

import queue
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import embedding

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._adapters import routers
from .._errors import UnsupportedError
from .._native import Engine, Lease
from ..distributed import share
from ._claims import BankClaim, parameter_names
from ._projections import Scratch
from ._tables import torch_device

IMPLEMENTATION = "understage"
# So many threads compute experts at once, and further ones wait. That bounds the scratch memory
# and the engine's leases.
MAX_THREADS = 4
# A prompt this long uses most experts of every layer, so what decode had kept is of little use.
_MIN_BORROWING_TOKENS = 32
# The weighted outputs of so many tokens are in memory at a time.
_SUM_TOKENS = 256


def serve_experts(
    model: Any, claims: Sequence[BankClaim], engine: Engine, group: dist.ProcessGroup | None
) -> None:
    scratches: queue.LifoQueue[Scratch] = queue.LifoQueue()
    for _ in range(MAX_THREADS):
        scratches.put(Scratch())
    layers = [_Layer(claim, engine, group, scratches) for claim in claims]
    for claim, layer in zip(claims, layers):
        module = model.get_submodule(claim.name)
        module._understage = layer
        module.config._experts_implementation_internal = IMPLEMENTATION
    for layer, following in zip(layers, claims[1:]):
        bank = following.bank
        router = routers.find_router(model, following.name, bank.experts, layer.claim.down.outputs)
        if router is not None:
            layer.next_router = (bank.layer, router)


class _Layer:
    """Computes one module's experts."""

    def __init__(
        self,
        claim: BankClaim,
        engine: Engine,
        group: dist.ProcessGroup | None,
        scratches: queue.LifoQueue[Scratch],
    ) -> None:
        self.claim = claim
        self.next_router: tuple[int, torch.nn.Module] | None = None
        self._engine = engine
        self._group = group
        self._scratches = scratches
        self._owned = None if group is None else share(claim.bank.experts, group)
        self._device = torch_device(engine.info.device)
        self._arrays: dict[str, torch.Tensor] = {}
        if engine.info.slot_pools[0].layout == "packed":
            arrays = engine.slot_arrays(claim.bank.layer)
            self._arrays = {name: torch.from_dlpack(array) for name, array in arrays.items()}

    def outputs(
        self, module: Any, order: torch.Tensor, hidden_states: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        """The output for each of the [token, k] ids, in the `order` that sorts them.

        They are not summed here, so the result does not depend on which wave serves which expert.
        """
        tokens, top_k = ids.shape
        # Each expert's outputs take the place of its inputs.
        states = hidden_states.index_select(0, order // top_k).to(module.down_proj.dtype)
        ids = ids.flatten().cpu()
        bounds = [0, *torch.bincount(ids).cumsum(0).tolist()]
        scratch = self._scratches.get()
        try:
            with self._engine.waves(
                self.claim.bank.layer,
                self._own(ids).numpy(),
                wait_for_slots=True,
                in_landing_order=True,
                borrow_pool=tokens >= _MIN_BORROWING_TOKENS,
            ) as waves:
                if self.next_router and tokens <= routers.MAX_GUESSING_TOKENS:
                    layer, router = self.next_router
                    guesses = routers.guess(router, hidden_states, top_k).cpu()
                    self._engine.look_ahead(layer, self._own(guesses).numpy())
                for lease in waves:
                    self._compute(module, lease, states, bounds, scratch)
        finally:
            self._scratches.put(scratch)
        if self._owned is not None:
            # All ranks but one then hold zero in each place, so the sum is exact.
            states[ids[order.cpu()] % self._owned.step != self._owned.start] = 0
            dist.all_reduce(states, group=self._group)
        return states

    def _own(self, ids: torch.Tensor) -> torch.Tensor:
        return ids if self._owned is None else ids[ids % self._owned.step == self._owned.start]

    def _compute(
        self, module: Any, lease: Lease, states: torch.Tensor, bounds: list[int], scratch: Scratch
    ) -> None:
        first, down = self.claim.first, self.claim.down
        first_bias, down_bias = (
            getattr(module, f"{name}_bias") if module.has_bias else None
            for name in parameter_names(module)
        )
        experts = lease.ids
        planes = [self._planes(lease, expert, slot) for expert, slot in zip(experts, lease.slots)]
        rows = [states[bounds[expert] : bounds[expert + 1]] for expert in experts]
        counts = [bounds[expert + 1] - bounds[expert] for expert in experts]

        inner = states.new_empty(sum(counts), first.outputs)
        for own_planes, inputs, out in zip(planes, rows, inner.split_with_sizes(counts)):
            # With `out`, autocast leaves a product alone, as it does `grouped_mm`.
            torch.mm(inputs, first.operand(own_planes, states, self._device, scratch), out=out)
        if first.alternates:
            inner = inner.view(len(inner), -1, 2).transpose(1, 2).flatten(1)
        if first_bias is not None:
            for expert, out in zip(experts, inner.split_with_sizes(counts)):
                out.add_(first_bias[expert])
        inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)

        gated = inner.to(states.dtype).split_with_sizes(counts)
        for expert, own_planes, inputs, out in zip(experts, planes, gated, rows):
            torch.mm(inputs, down.operand(own_planes, states, self._device, scratch), out=out)
            if down_bias is not None:
                out.add_(down_bias[expert])

    def _planes(self, lease: Lease, expert: int, slot: int) -> Mapping[str, Any]:
        # Only an array shows gate and up joined, and codes are decoded apart.
        if self._arrays and self.claim.first.is_plain and self.claim.down.is_plain:
            return {name: array[slot] for name, array in self._arrays.items()}
        return lease.planes(expert)


class _WithoutGradient(torch.autograd.Function):
    """Refuses a backward pass, because by then the slots would hold other experts."""

    @staticmethod
    def forward(_context: Any, compute: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return compute(*inputs)

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> None:
        raise UnsupportedError("served experts are for inference, and have no backward pass")


@torch.compiler.disable
def _forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    layer = getattr(module, "_understage", None)
    if layer is None:
        raise UnsupportedError(
            f"the experts implementation {IMPLEMENTATION} is only for a model from "
            "understage.transformers.load"
        )
    sorted_ids, order = torch.sort(top_k_index.flatten())
    compute = partial(layer.outputs, module, order)
    outputs = _WithoutGradient.apply(compute, hidden_states, top_k_index)
    if module.has_post_expert_norm:
        outputs = module._apply_post_expert_norm(outputs, sorted_ids)
    places = order.argsort().view(top_k_index.shape)
    weights = top_k_weights.reshape(*places.shape, 1)
    # `embedding` copies whole rows, which is several times as fast as indexing.
    sums = [
        (embedding(own_places, outputs) * own_weights).sum(dim=1).to(outputs.dtype)
        for own_places, own_weights in zip(places.split(_SUM_TOKENS), weights.split(_SUM_TOKENS))
    ]
    return torch.cat(sums).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
