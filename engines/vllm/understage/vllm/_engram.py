"""DeepSeek V4.1's Engram. Its rows are read while the layers before it run."""

from __future__ import annotations

import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch

from vllm.distributed import get_tp_group
from vllm.models.deepseek_v41.nvidia import model as deepseek
from vllm.utils.platform_utils import is_pin_memory_available

from .._adapters.hosts import rebinding
from .._adapters.tables import ENGRAM_FP4, ENGRAM_FP8, TableShare
from .._native import Ticket
from ._graphs import between_graphs, to_host


class _AbsentTable(torch.nn.Module):
    """Takes the place of ParallelEngramEmbedding, with the figures that the model reads from it."""

    cpu_offload = False
    dp_size = 1

    def __init__(self, heads: int, padded_heads: int, width: int) -> None:
        super().__init__()
        self.tp_size = get_tp_group().world_size
        self.n_hash_cols = heads
        self.part_n_hash_cols = padded_heads
        self.dim = width


class ServedEngram(deepseek.Engram):
    """vLLM still hashes, gathers the ranks' heads, and applies the rows."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        given = inspect.signature(super().__init__).bind(*arguments, **options).arguments
        self._prefix = given["prefix"]
        super().__init__(*arguments, **options)

    def _create_embedding(self, layout: Any, layer_hash_index: int) -> torch.nn.Module:
        rows = sum(sum(sizes) for sizes in layout.primes[layer_hash_index])
        shape = (rows, layout.n_hash_cols, layout.head_dim)
        encoding = ENGRAM_FP4 if layout.packed_fp4 else ENGRAM_FP8
        self.share = TableShare(self._prefix, shape, encoding, get_tp_group())
        return _AbsentTable(layout.n_hash_cols, self.share.padded_heads, layout.head_dim)

    def _init_staging(self, max_tokens: int, head_dim: int) -> None:
        super()._init_staging(max_tokens, head_dim)
        is_pinned = self.staged_rows.is_cuda and is_pin_memory_available()
        self._read = torch.zeros_like(self.staged_rows, device="cpu", pin_memory=is_pinned)
        self._ticket: Ticket[torch.Tensor] | None = None

    def prepare_embeddings(self, hash_ids: torch.Tensor) -> None:
        self._start_reading(hash_ids)

    def _ready_rows(self, num_tokens: int) -> torch.Tensor:
        rows = self.staged_rows[:num_tokens]
        self._finish_reading(rows)
        return rows

    @between_graphs
    def _start_reading(self, hash_ids: torch.Tensor) -> None:
        # If a step failed before this layer, dropping its ticket waits for the reads to end.
        self._ticket = None
        ids = to_host(self.share.own(hash_ids))
        self._ticket = self.share.submit(ids, self._read[: len(ids)])

    @between_graphs
    def _finish_reading(self, rows: torch.Tensor) -> None:
        ticket, self._ticket = self._ticket, None
        if ticket is not None:
            ticket.result()
        rows.copy_(self._read[: len(rows)], non_blocking=True)


def replacing() -> AbstractContextManager[None]:
    """Engram is no pluggable layer, so the name by which the model finds it is rebound."""
    return rebinding(deepseek, "Engram", ServedEngram)
