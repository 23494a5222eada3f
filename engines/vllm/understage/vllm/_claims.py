"""Finds which layer each bank of experts belongs to, by letting vLLM load stand-ins.

A stand-in has a stored tensor's shape and type, and no memory. It passes through the model's own
`load_weights`, so no architecture is named here. Slots hold experts as they are stored, so it must
reach its layer unchanged: a model that would transpose, reorder or rescale it is refused.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from .._errors import UnsupportedError
from .._records import ExpertsRole
from ._banks import SCALE, Bank
from ._modes import LEAVE_EXPERTS

# vLLM's names for the projections, and ours.
_GATED = {"w1": "gate", "w3": "up", "w2": "down"}
_UNGATED = {"w1": "up", "w2": "down"}


class Claims:
    def __init__(self, banks: Mapping[int, Bank]) -> None:
        self._banks = banks
        # Views share their storage, which therefore identifies a stand-in and any slice of it.
        self._origins: dict[torch.UntypedStorage, tuple[str, ExpertsRole]] = {}
        self._unclaimed = {
            (layer, index): plane.tensor
            for layer, bank in banks.items()
            for index, plane in enumerate(bank.stored.planes)
        }

    def stand_in(self, name: str, role: ExpertsRole, tensor: torch.Tensor) -> torch.Tensor:
        # Outside inference mode, a tensor counts the writes to it.
        with torch.inference_mode(False):
            stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        self._origins[stand_in.untyped_storage()] = (name, role)
        return stand_in

    def claim(
        self, module: str, loaded: torch.Tensor, shard_id: str, expert: int, is_scale: bool
    ) -> Bank:
        """vLLM gives `loaded` to `module` as one projection of one expert, or as its scales."""
        origin = self._origins.get(loaded.untyped_storage())
        if origin is None:
            raise UnsupportedError(
                f"vLLM gives {module} a tensor that is not one of the stored experts, or is a "
                f"changed copy of one; {LEAVE_EXPERTS}"
            )
        name, role = origin
        bank = self._banks[role.layer]
        plane = bank.stored.planes[role.plane]
        projection = (_GATED if bank.first == "gate_up" else _UNGATED).get(shard_id)

        shape = plane.shape
        offset = expert * math.prod(shape) if role.expert is None else 0
        if plane.name.startswith("gate_up") and projection != "down":
            shape = (shape[0] // 2, shape[1])
            offset += math.prod(shape) if projection == "up" else 0
            projection = "gate_up"
        is_as_stored = (
            plane.name == f"{projection}{SCALE if is_scale else ''}"
            and role.expert in (None, expert)
            and (tuple(loaded.shape), loaded.storage_offset()) == (shape, offset)
            and loaded.is_contiguous()
            and loaded._version == 0
        )
        if not is_as_stored:
            raise UnsupportedError(
                f"vLLM rearranges or changes tensor {name} for {module}, and experts are served "
                f"as stored; {LEAVE_EXPERTS}"
            )
        self._unclaimed.pop((role.layer, role.plane), None)
        return bank

    def finish(self) -> None:
        self._origins.clear()
        for tensor in self._unclaimed.values():
            raise UnsupportedError(
                f"no layer of the model has claimed tensor {tensor}; {LEAVE_EXPERTS}"
            )
