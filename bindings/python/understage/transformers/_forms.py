"""Which stored experts can be run, and how their planes become matrices."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from .._errors import CheckpointError, UnsupportedError
from .._records import ExpertBank, Plane

_FLOATS = ("BF16", "F16", "F32")
_FP8 = "F8_E4M3"


class ExpertForm:
    """A layer's experts, plain or in block FP8. It refuses any other form."""

    def __init__(self, bank: ExpertBank, block: tuple[int, int]) -> None:
        self._block = block
        planes = {plane.name: plane for plane in bank.planes}
        self._first = ("gate_up",) if "gate_up" in planes else ("gate", "up")
        for name in (*self._first, "down"):
            if name not in planes:
                raise UnsupportedError(f"the experts of layer {bank.layer} have no {name} weights")
            self._check(planes.pop(name), planes.pop(f"{name}_scale", None))
            # An input scale is for FP8 activations. Ours stay in the model's type, so it is unused.
            planes.pop(f"{name}_input_scale", None)
        for plane in planes.values():
            raise UnsupportedError(f"tensor {plane.tensor} belongs to an unsupported quantisation")
        shapes = {plane.name: plane.shape for plane in bank.planes}
        rows = sum(shapes[name][0] for name in self._first)
        self.shapes = (
            (bank.experts, rows, shapes[self._first[0]][1]),
            (bank.experts, *shapes["down"]),
        )

    def _check(self, weight: Plane, scale: Plane | None) -> None:
        is_plain = weight.encoding in _FLOATS and scale is None
        is_fp8 = weight.encoding == _FP8 and scale is not None and scale.encoding in _FLOATS
        if len(weight.shape) != 2 or not (is_plain or is_fp8):
            scaled = f"with {scale.encoding} scales" if scale else "with no scale"
            raise UnsupportedError(
                f"tensor {weight.tensor} is {weight.encoding} {list(weight.shape)} {scaled}, "
                f"expected a matrix of {', '.join(_FLOATS)} or block FP8"
            )
        grid = tuple(-(-size // block) for size, block in zip(weight.shape, self._block))
        if scale is not None and scale.shape != grid:
            raise CheckpointError(
                f"tensor {scale.tensor} has shape {list(scale.shape)}, expected {list(grid)} "
                f"for blocks of {list(self._block)}"
            )

    def matrices(
        self, arrays: Mapping[str, torch.Tensor], slot: int, like: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A slot's [gate; up] and down, with the type and device of `like`."""
        first = [self._matrix(arrays, name, slot, like) for name in self._first]
        # Two half-size products may round differently from the one that transformers computes.
        gate_up = first[0] if len(first) == 1 else torch.cat(first)
        return gate_up, self._matrix(arrays, "down", slot, like)

    def _matrix(
        self, arrays: Mapping[str, torch.Tensor], name: str, slot: int, like: torch.Tensor
    ) -> torch.Tensor:
        weight = arrays[name][slot].to(like.device)
        if (scales := arrays.get(f"{name}_scale")) is not None:
            weight = self._scaled(weight.float(), scales[slot].to(like.device, torch.float32))
        return weight.to(like.dtype)

    def _scaled(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        rows, columns = values.shape
        block_rows, block_columns = self._block
        scales = scales.repeat_interleave(block_columns, dim=1)[:, :columns]
        if rows % block_rows:
            return values.mul_(scales.repeat_interleave(block_rows, dim=0)[:rows])
        return values.view(-1, block_rows, columns).mul_(scales[:, None]).view(rows, columns)
