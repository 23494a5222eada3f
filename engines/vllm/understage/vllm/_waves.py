"""Computes one layer's routed experts, wave by wave."""

from __future__ import annotations

from typing import Any

import torch

from .._adapters import routers
from .._native import Engine
from ._banks import SCALE, Bank
from ._graphs import between_graphs, to_host
from ._kernels import Matrices, in_torch, in_triton

# A wave is computed so many pairs at a time. vLLM sizes its KV cache by the memory that one trial
# step takes, so a step's temporaries must not depend much on which experts are resident.
_MAX_PAIRS = 8192


class WaveRunner:
    def __init__(self, engine: Engine, bank: Bank, activation: Any, is_own: torch.Tensor) -> None:
        """`is_own` says of each expert whether this rank computes it."""
        self.layer = bank.stored.layer
        self.next_router: tuple[WaveRunner, torch.nn.Module] | None = None
        self._engine = engine
        self._activation = activation
        self._experts = bank.stored.experts
        # Maps an id to itself, or to -1 for another rank's. The last entry maps -1, the padding.
        ids = torch.arange(self._experts, device="cpu")
        self._own_ids = torch.cat([ids.where(is_own, -1), ids.new_tensor([-1])])
        arrays = {
            name: torch.from_dlpack(array) for name, array in engine.slot_arrays(self.layer).items()
        }
        self._first, self._down = (
            Matrices(arrays[name], arrays.get(name + SCALE), bank.block)
            for name in (bank.first, "down")
        )
        self._kernel = in_triton if self._down.values.is_cuda else in_torch

    @between_graphs
    def run(
        self, states: torch.Tensor, weights: torch.Tensor, routed: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Writes each token's weighted sum over this rank's experts. `routed` is [token, k]."""
        tokens, top_k = routed.shape
        ids = self._own_ids[to_host(routed).flatten().long()]
        weights = weights.flatten()
        # Pairs are summed at the end, so that the order does not depend on what was resident.
        outputs = states.new_zeros(tokens * top_k, states.shape[-1])
        options: dict[str, Any] = {"wait_for_slots": True, "in_landing_order": True}
        with self._engine.waves(self.layer, ids.numpy(), **options) as waves:
            if self.next_router is not None and 0 < tokens <= routers.MAX_GUESSING_TOKENS:
                following, router = self.next_router
                following._look_ahead(routers.guess(router, states, top_k))
            # On a GPU, a lease is released on the current stream, after the kernels that use it.
            for lease in waves:
                slot_of = torch.full_like(self._own_ids, -1)
                slot_of[list(lease.ids)] = slot_of.new_tensor(lease.slots)
                slots = slot_of[ids]
                for pairs in (slots >= 0).nonzero().flatten().split(_MAX_PAIRS):
                    places = pairs.to(states.device, non_blocking=True)
                    outputs[places] = self._kernel(
                        self._first,
                        self._down,
                        self._activation,
                        states[places // top_k],
                        slots[pairs],
                        weights[places],
                    )
        torch.sum(outputs.unflatten(0, (tokens, top_k)), dim=1, out=out)

    def _look_ahead(self, guesses: torch.Tensor) -> None:
        ids = self._own_ids[to_host(guesses)]
        self._engine.look_ahead(self.layer, ids[ids >= 0].numpy())
