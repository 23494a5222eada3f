"""Sharing heads and experts between the ranks of a torch.distributed group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ._errors import RequestError
from ._native import Engine

__all__ = ["gather", "share"]


def share(count: int, group: dist.ProcessGroup | None = None) -> range:
    """This rank's heads or experts out of `count`.

    The share is strided to balance the reads. Neighbouring heads hash n-grams of the same order,
    and the cache hits more often for some orders than for others.
    """
    rank = dist.get_rank(group)
    if rank < 0:
        raise RequestError("this process is not a rank of the group")
    return range(rank, count, dist.get_world_size(group))


def gather(
    engine: Engine, tokens: Any, *, group: dist.ProcessGroup | None = None, **options: Any
) -> torch.Tensor:
    """`engine.gather` for every head, of which this rank reads only its share.

    Every rank must call it with the same arguments. `options` are `history`, `mask`, `tables`,
    `dtype` and `priority`.
    """
    if unknown := options.keys() - {"history", "mask", "tables", "dtype", "priority"}:
        raise TypeError(f"gather takes no {', '.join(sorted(unknown))}")

    def read(heads: range) -> torch.Tensor:
        return torch.from_dlpack(engine.gather(tokens, heads=heads, **options))

    tables = engine.checkpoint.tables
    # Without a table, the engine says what is wrong.
    return _join_heads(read, tables[0].heads if tables else 1, group)


def _join_heads(
    read: Callable[[range], torch.Tensor], heads: int, group: dist.ProcessGroup | None
) -> torch.Tensor:
    """Turns what each rank reads, as [..., its heads, value], into [..., head, value]."""
    ranks = dist.get_world_size(group)
    # A rank beyond the last head reads one anyway, to learn the shape.
    own = read(share(heads, group) or range(1))
    padded = own.new_zeros(*own.shape[:-2], -(-heads // ranks), own.shape[-1])
    padded[..., : own.shape[-2], :] = own
    parts = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(parts, padded, group=group)
    return torch.stack(parts, dim=-2).flatten(-3, -2)[..., :heads, :].contiguous()
