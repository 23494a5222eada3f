"""DeepSeek V4.1's Engram."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from sglang.srt.layers import engram

from .._adapters.hosts import rebinding
from ._rows import ServedRows


class ServedEngramEmbedding(ServedRows):
    """It has EngramEmbedding's arguments, and what the rest of SGLang asks of that class."""

    host_table = None
    shared_host_table_without_ats = False
    staged_by_scheduler = False

    def __init__(
        self, rows: int, width: int, layer: int, column_bounds: tuple[int, ...], **_form: object
    ) -> None:
        shape = (rows, len(column_bounds) - 1, width)
        super().__init__(f"layers.{layer}.engram.embed", shape)

    def finish_load(self, label: str) -> None:
        """Nothing was loaded."""

    def forward(self, ids: torch.Tensor, *_batch: object, **_parallelism: object) -> torch.Tensor:
        return super().forward(ids)


def replacing(_text_config: Any) -> AbstractContextManager[None]:
    return rebinding(engram, "EngramEmbedding", ServedEngramEmbedding)


def is_of_table(tensor: str) -> bool:
    """That includes its scales."""
    return ".engram.embed." in tensor
