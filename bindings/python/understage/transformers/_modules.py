"""Modules without parameters, which stand in for a table and for a layer's experts."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from .._errors import UnsupportedError
from .._native import Engine
from ..distributed import _join_heads, share
from ._forms import ExpertForm


class ServedTable(torch.nn.Module):
    """Fetches rows by id. The model still does the hashing, so its caches, beam search and draft
    models work unchanged.
    """

    weight: torch.Tensor

    def __init__(
        self, stock: torch.nn.Module, engine: Engine, table: int, group: dist.ProcessGroup | None
    ) -> None:
        super().__init__()
        self._engine = engine
        self._table = table
        self._group = group
        self._width = engine.checkpoint.tables[table].width
        self._device = torch_device(engine)
        # An empty `weight`: the parent module reads its device, and `to` gives it the model's type.
        self.register_buffer("weight", stock.weight.new_empty(0), persistent=False)

    @torch.compiler.disable
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if self._group is None:
            return self._read(ids)
        return _join_heads(lambda own: self._read(ids[..., list(own)]), ids.shape[-1], self._group)

    def _read(self, ids: torch.Tensor) -> torch.Tensor:
        dtype = torch.bfloat16 if self.weight.dtype == torch.bfloat16 else torch.float32
        rows = torch.empty(*ids.shape, self._width, dtype=dtype, device=self._device)
        return self._engine.rows(ids.cpu().contiguous(), table=self._table, out=rows).to(
            self.weight
        )


class ServedExperts(torch.nn.Module):
    """The arithmetic of transformers' `grouped_mm` experts, one leased expert at a time."""

    like: torch.Tensor

    def __init__(
        self,
        stock: torch.nn.Module,
        engine: Engine,
        layer: int,
        form: ExpertForm,
        group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__()
        self._engine = engine
        self._layer = layer
        self._form = form
        self._group = group
        self.num_experts = stock.num_experts
        self.act_fn = stock.act_fn
        self._owned = range(self.num_experts) if group is None else share(self.num_experts, group)
        # Not buffers: `to`, `state_dict` and the loader must leave the slots alone.
        self._arrays = {
            name: torch.from_dlpack(array) for name, array in engine.slot_arrays(layer).items()
        }
        self.register_buffer("like", stock.down_proj.new_empty(0), persistent=False)

    @torch.compiler.disable
    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        outputs = _WithoutGradient.apply(self._outputs, hidden_states, top_k_index)
        return (outputs * top_k_weights.unsqueeze(-1)).sum(dim=1).to(hidden_states.dtype)

    def _outputs(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor) -> torch.Tensor:
        """Each routed expert's output, as [token, k, hidden].

        They are not summed here, so the result does not depend on which wave serves which expert.
        """
        ids = top_k_index.reshape(-1)
        by_expert = torch.sort(ids).indices
        inputs = hidden_states[by_expert // top_k_index.shape[-1]].to(self.like.dtype)
        outputs = torch.zeros_like(inputs)
        ids = ids.cpu()
        bounds = [0, *torch.bincount(ids, minlength=self.num_experts).cumsum(0).tolist()]
        if self._group is not None:
            ids = ids[ids % self._owned.step == self._owned.start]

        with self._engine.waves(self._layer, ids) as waves:
            for lease in waves:
                for expert, slot in zip(lease.ids, lease.slots):
                    rows = slice(bounds[expert], bounds[expert + 1])
                    gate_up, down = self._form.matrices(self._arrays, slot, self.like)
                    # With `out`, autocast leaves a product alone, as it does `grouped_mm`.
                    both = inputs.new_empty(rows.stop - rows.start, len(gate_up))
                    gate, up = torch.mm(inputs[rows], gate_up.T, out=both).chunk(2, dim=-1)
                    torch.mm(self.act_fn(gate) * up, down.T, out=outputs[rows])

        if self._group is not None:
            # All ranks but one hold zero in each place, so this sum is exact.
            dist.all_reduce(outputs, group=self._group)
        outputs = torch.empty_like(outputs).index_copy_(0, by_expert, outputs)
        return outputs.view(*top_k_index.shape, hidden_states.shape[-1])


class _WithoutGradient(torch.autograd.Function):
    """Refuses a backward pass, because by then the slots would hold other experts."""

    @staticmethod
    def forward(_context: Any, compute: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return compute(*inputs)

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> None:
        raise UnsupportedError("served experts are for inference, and have no backward pass")


def torch_device(engine: Engine) -> torch.device:
    name = engine.info.device
    return torch.device("cpu" if name == "host" else name)
