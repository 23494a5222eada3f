"""Which stored experts vLLM's kernels can compute on as they are."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._adapters.schemes import read_scheme
from .._errors import CheckpointError, UnsupportedError
from .._native import Checkpoint
from .._records import ExpertBank, Plane
from ._modes import LEAVE_EXPERTS

_PROJECTIONS = ("gate_up", "gate", "up", "down")
_FLOATS = {"torch.bfloat16": "BF16", "torch.float16": "F16", "torch.float32": "F32"}
SCALE = "_scale"


@dataclass(frozen=True)
class Bank:
    """One layer's experts, in a form that is served."""

    stored: ExpertBank
    block: tuple[int, int] | None
    """The rows and columns of FP8 values that share a scale, or None if the values are plain."""

    @property
    def first(self) -> str:
        """The name of the slot array that the input is multiplied by."""
        return "up" if self.stored.planes[0].name == "up" else "gate_up"


def read_banks(checkpoint: Checkpoint, folder: Path, model_config: Any) -> dict[int, Bank]:
    """The banks by layer. It refuses any that is neither in the model's type nor in block FP8."""
    try:
        for bank in checkpoint.chunk_banks:
            raise UnsupportedError(f"tensor {bank.planes[0].tensor} is of a second bank of experts")
        for tensor in checkpoint.companion_tensors:
            raise UnsupportedError(f"tensor {tensor} belongs to the experts, and would be ignored")
        config = model_config.hf_config.to_dict()
        blocks = read_scheme(config, folder / "config.json").blocks
        if model_config.quantization and not model_config.model_arch_config.quantization_config:
            raise UnsupportedError(
                f"experts are served as stored, so --quantization {model_config.quantization} "
                "cannot apply to them"
            )
        plain = _FLOATS[str(model_config.dtype)]
        return {
            bank.layer: Bank(bank, _block_of(bank, plain, blocks))
            for bank in checkpoint.expert_banks
        }
    except UnsupportedError as cause:
        raise UnsupportedError(f"{cause}; {LEAVE_EXPERTS}") from None


def _block_of(
    bank: ExpertBank, plain: str, blocks: tuple[tuple[int, int], ...]
) -> tuple[int, int] | None:
    planes = {plane.name: plane for plane in bank.planes}
    weights = [plane for plane in bank.planes if plane.name in _PROJECTIONS]
    block = next((block for block in blocks if min(block) > 1), None)
    if weights[0].encoding != "F8_E4M3":
        block = None
    for weight in weights:
        if weight.encoding != ("F8_E4M3" if block else plain) or len(weight.shape) != 2:
            raise _refusal(weight, f"a matrix of {plain}, the model's type, or of block FP8")
        del planes[weight.name]
        if block:
            _check_scales(weight, planes.pop(weight.name + SCALE, None), block)
    for plane in planes.values():
        raise UnsupportedError(f"tensor {plane.tensor} belongs to an unsupported quantisation")
    return block


def _check_scales(weight: Plane, scales: Plane | None, block: tuple[int, int]) -> None:
    if scales is None:
        raise CheckpointError(f"tensor {weight.tensor} is FP8, and has no scales")
    grid = tuple(-(-size // step) for size, step in zip(weight.shape, block))
    if scales.shape != grid or scales.encoding not in ("F32", "BF16"):
        raise _refusal(scales, f"F32 or BF16 {list(grid)}, a scale for each block of {list(block)}")
    # The up projection's rows follow the gate's in a slot, and its blocks must start there.
    if weight.name == "gate" and weight.shape[0] % block[0]:
        raise _refusal(weight, f"whole blocks of {block[0]} rows")


def _refusal(plane: Plane, expected: str) -> UnsupportedError:
    found = f"{plane.encoding} {list(plane.shape)}"
    return UnsupportedError(f"tensor {plane.tensor} is {found}, expected {expected}")
