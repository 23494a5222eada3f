"""How the tensors of one stored matrix, plain or quantised, become its values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._adapters.schemes import Scheme
from .._errors import CheckpointError, UnsupportedError
from .._native import _decode_stacked

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# A part's key is what the name of its plane adds to its projection's.
WEIGHT, SCALE, MULTIPLIER, DIVISOR = "", "_scale", "_scale_2", "_global_scale"
_SCALE_ENCODINGS = {
    "F32": "f32",
    "BF16": "bf16",
    "F16": "f16",
    "F8_E4M3": "e4m3",
    "F8_E8M0": "e8m0",
    "U8": "e8m0",
}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclass(frozen=True)
class Stored:
    tensor: str
    encoding: str
    shape: tuple[int, ...]

    def refusal(self, expected: str) -> UnsupportedError:
        found = f"{self.encoding} {list(self.shape)}"
        return UnsupportedError(f"tensor {self.tensor} is {found}, expected {expected}")


class Form:
    """A plain matrix, or codes times scales. It refuses any other form."""

    def __init__(self, parts: Mapping[str, Stored], scheme: Scheme, columns: int | None) -> None:
        """Codes that are packed into I32 need `columns`."""
        for key, part in parts.items():
            if key not in (WEIGHT, SCALE, MULTIPLIER, DIVISOR):
                raise UnsupportedError(
                    f"tensor {part.tensor} belongs to an unsupported quantisation"
                )
            if key in (MULTIPLIER, DIVISOR) and (
                part.encoding not in FLOATS or math.prod(part.shape) != 1
            ):
                raise part.refusal("one float")
        self.parts = parts
        weight = parts[WEIGHT]
        self.is_plain = len(parts) == 1
        if self.is_plain:
            if weight.encoding not in FLOATS or len(weight.shape) != 2:
                raise weight.refusal(f"a matrix of {', '.join(FLOATS)}, or codes with scales")
            self.shape = weight.shape
            return
        scale = parts.get(SCALE)
        if scale is None or scale.encoding not in _SCALE_ENCODINGS:
            raise (scale or weight).refusal(f"scales of {', '.join(_SCALE_ENCODINGS)}")
        self._scale_encoding = _SCALE_ENCODINGS[scale.encoding]
        self._code_encoding, columns = _codes_of(weight, scheme, columns)
        self.shape = (weight.shape[0], columns)
        self._block = self._block_of(scale, scheme)

    def _block_of(self, scale: Stored, scheme: Scheme) -> tuple[int, int]:
        rows, columns = self.shape
        grid = (*scale.shape, 1, 1)[:2]
        # Then one scale for a row, for a fused gate or up, or for all, and microscaling's blocks.
        usual = (
            (1, columns),
            (-(-rows // 2), columns),
            (rows, columns),
            (1, 32),
            (1, 16),
            (32, 32),
        )
        for block in (*scheme.blocks, *usual):
            fits = grid == (-(-rows // block[0]), -(-columns // block[1]))
            if fits and math.prod(scale.shape) == math.prod(grid):
                return block
        raise CheckpointError(
            f"tensor {scale.tensor} has shape {list(scale.shape)}, expected a scale for each block "
            f"of {list((scheme.blocks or usual)[0])} in {list(self.shape)} values"
        )

    def arguments(self, arrays: Mapping[str, Any], projection: str) -> tuple[Any, ...]:
        """Those of `decode_matrix`. Each part is in `arrays`, under `projection` and its key."""
        multiplier, divisor = (
            float(as_tensor(arrays[projection + key])) if key in self.parts else 1.0
            for key in (MULTIPLIER, DIVISOR)
        )
        form = (self._code_encoding, self._scale_encoding, self._block)
        return arrays[projection], arrays[projection + SCALE], *form, multiplier, divisor

    def in_torch(self, arrays: Mapping[str, Any], projection: str) -> torch.Tensor:
        """The values that the core gives, for arrays on any device."""
        if self.is_plain:
            return as_tensor(arrays[projection])
        codes, scales, *_, multiplier, divisor = self.arguments(arrays, projection)
        codes, scales = as_tensor(codes), as_tensor(scales)
        rows, columns = self.shape
        block_rows, block_columns = self._block
        codes = codes.view(torch.uint8).view(rows, -1)
        if self._code_encoding in ("e2m1", "offset4"):
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).view(rows, -1)
        codes = codes[:, :columns]
        if self._code_encoding == "e2m1":
            values = torch.tensor(_E2M1, dtype=torch.float32, device=codes.device)[codes.int()]
        elif self._code_encoding in ("e4m3", "i8"):
            values = codes.view(
                torch.int8 if self._code_encoding == "i8" else torch.float8_e4m3fn
            ).float()
        else:
            values = codes.float() - (8 if self._code_encoding == "offset4" else 128)
        if self._scale_encoding == "e8m0":
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.float().view(-(-rows // block_rows), -1) * multiplier / divisor
        scales = scales.repeat_interleave(block_rows, dim=0)[:rows]
        return values * scales.repeat_interleave(block_columns, dim=1)[:, :columns]


def stacked_shape(forms: Mapping[str, Form]) -> tuple[int, int]:
    shapes = [form.shape for form in forms.values()]
    return sum(rows for rows, _ in shapes), shapes[0][1]


def decode(forms: Mapping[str, Form], arrays: Mapping[str, Any], out: torch.Tensor) -> None:
    """Writes the values of projections of one shape, each below the one before."""
    if out.device.type != "cpu" or any(form.is_plain for form in forms.values()):
        for (name, form), own in zip(forms.items(), out.chunk(len(forms))):
            own.copy_(form.in_torch(arrays, name))
    elif out.dtype in (torch.bfloat16, torch.float32):
        matrices = [form.arguments(arrays, name) for name, form in forms.items()]
        _decode_stacked(matrices, out, torch.get_num_threads())
    else:
        # The core writes no float16.
        decode(forms, arrays, values := torch.empty_like(out, dtype=torch.float32))
        out.copy_(values)


def _codes_of(weight: Stored, scheme: Scheme, columns: int | None) -> tuple[str, int]:
    """The codes' encoding, and the values in a row."""
    stored = math.prod(weight.shape[1:])
    is_matrix = len(weight.shape) == 2
    # gpt-oss cuts each row into blocks, which makes a third dimension.
    if weight.encoding == "U8" and (is_matrix or weight.shape[2:] == (16,)):
        return "e2m1", 2 * stored
    if weight.encoding == "I8" and is_matrix:
        return ("e2m1", 2 * stored) if scheme.int8_holds_fp4 else ("i8", stored)
    if weight.encoding == "F8_E4M3" and is_matrix:
        return "e4m3", stored
    if weight.encoding == "I32" and is_matrix and columns:
        for bits in (4, 8):
            if stored == -(-columns * bits // 32):
                return f"offset{bits}", columns
    raise weight.refusal("a matrix of FP8, FP4, or integers of 4 or 8 bits")


def as_tensor(array: Any) -> torch.Tensor:
    return array if isinstance(array, torch.Tensor) else torch.from_dlpack(array)
