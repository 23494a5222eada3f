"""Turns a leased expert's planes into the matrices that the model multiplies by."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ._forms import FLOATS, WEIGHT, Form, as_tensor, decode, stacked_shape


class Scratch:
    """Memory for the matrices that cannot be used as stored. One thread has it at a time."""

    def __init__(self) -> None:
        self._bytes: dict[str, torch.Tensor] = {}

    def matrix(
        self, purpose: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """It replaces the last one of the same purpose."""
        # A GPU's allocator keeps its memory, and knows which streams are still using it.
        if device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=device)
        size = math.prod(shape) * dtype.itemsize
        if len(self._bytes.get(purpose, ())) < size:
            # What is made in inference mode cannot be written outside it.
            with torch.inference_mode(False):
                self._bytes[purpose] = torch.empty(size, dtype=torch.uint8, device=device)
        return self._bytes[purpose][:size].view(dtype).view(shape)


@dataclass(frozen=True)
class Projection:
    """An expert's share of one parameter of the stock module."""

    forms: Mapping[str, Form]
    """By plane: one, or the gate's and then the up's, whose rows follow each other."""
    is_in_by_out: bool
    """Whether the stored matrix is [in, out], and not [out, in]."""
    is_copied_transposed: bool
    """A product's rounding depends on the matrix's layout, so this gives it the model's."""
    alternates: bool
    """Whether gate and up alternate here, though the model has one after the other."""

    @cached_property
    def shape(self) -> tuple[int, int]:
        return stacked_shape(self.forms)

    @property
    def outputs(self) -> int:
        rows, columns = self.shape
        return columns if self.is_in_by_out else rows

    @cached_property
    def is_plain(self) -> bool:
        return all(form.is_plain for form in self.forms.values())

    def is_stored_as(self, dtype: torch.dtype) -> bool:
        return all(FLOATS.get(form.parts[WEIGHT].encoding) == dtype for form in self.forms.values())

    def scratch_bytes(self, dtype: torch.dtype) -> int:
        copies = (not self.is_stored_as(dtype)) + self.is_copied_transposed
        return copies * math.prod(self.shape) * int(dtype.itemsize)

    def operand(
        self, planes: Mapping[str, Any], like: torch.Tensor, device: torch.device, scratch: Scratch
    ) -> torch.Tensor:
        """The matrix as [in, out], with the type and device of `like`. `planes` are on `device`."""
        stored = planes.get("_".join(self.forms)) if self.is_plain else None
        matrix = None if stored is None else as_tensor(stored)
        if matrix is None:
            matrix = scratch.matrix("decoded", self.shape, like.dtype, device)
            decode(self.forms, planes, matrix)
        elif matrix.dtype != like.dtype:
            matrix = scratch.matrix("decoded", self.shape, like.dtype, device).copy_(matrix)
        if self.is_copied_transposed:
            matrix = (
                scratch.matrix("transposed", matrix.T.shape, like.dtype, device).copy_(matrix.T).T
            )
        return (matrix if self.is_in_by_out else matrix.T).to(like.device)
