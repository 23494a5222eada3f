"""The module that takes the place of either table. SGLang still hashes, and keeps the history."""

from __future__ import annotations

import torch

from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.breakable_cuda_graph import (  # noqa: E501
    eager_on_graph,
)
from sglang.srt.runtime_context import get_parallel

from .._adapters.tables import TableShare


class ServedRows(torch.nn.Module):
    def __init__(self, module: str, shape: tuple[int, int, int]) -> None:
        """The arguments are those of TableShare."""
        super().__init__()
        self._group = get_parallel().tp_group
        self.share = TableShare(module, shape, None, self._group)
        _, self._heads, self._width = shape

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Turns [token, head] into BF16 [token, head, value]. A rank reads only its own heads."""
        shape = (len(ids), self.share.padded_heads, self._width)
        rows = torch.empty(shape, dtype=torch.bfloat16, device=ids.device)
        _read(self.share, ids, rows)
        if self._group.world_size == 1:
            return rows
        return self._group.all_gather(rows, dim=1)[:, : self._heads]


@eager_on_graph
def _read(share: TableShare, ids: torch.Tensor, rows: torch.Tensor) -> None:
    """A breakable graph stops for this at each replay."""
    # torch reuses pinned memory only once the upload from it has finished.
    on_host = torch.empty_like(rows, device="cpu", pin_memory=True) if rows.is_cuda else rows
    if (ticket := share.submit(share.own(ids).cpu(), on_host)) is not None:
        ticket.result()
    if rows.is_cuda:
        rows.copy_(on_host, non_blocking=True)
