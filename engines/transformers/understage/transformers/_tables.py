"""An embedding whose rows the engine serves."""

from __future__ import annotations

import torch
import torch.distributed as dist

from .._native import Engine
from ..distributed import _join_heads


class ServedEmbedding(torch.nn.Embedding):
    """Fetches rows by id. The model still does any hashing, so its caches, beam search and draft
    models work unchanged. Its `weight` is empty, and gives the rows their type and device.
    """

    _engine: Engine
    _device: torch.device
    _table: int
    _group: dist.ProcessGroup | None

    @torch.compiler.disable
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if self._group is None:
            return self._read(ids)
        return _join_heads(lambda own: self._read(ids[..., list(own)]), ids.shape[-1], self._group)

    def _read(self, ids: torch.Tensor) -> torch.Tensor:
        dtype = torch.bfloat16 if self.weight.dtype == torch.bfloat16 else torch.float32
        rows = torch.empty(*ids.shape, self.embedding_dim, dtype=dtype, device=self._device)
        self._engine.rows(ids.cpu().contiguous(), table=self._table, out=rows)
        return rows.to(self.weight)


def serve_table(
    module: torch.nn.Embedding, engine: Engine, table: int, group: dist.ProcessGroup | None
) -> None:
    stock = type(module)
    # A subclass, such as Gemma's, scales what its base class looks up. So ours goes in between.
    is_plain = stock is torch.nn.Embedding
    module.__class__ = (
        ServedEmbedding if is_plain else type(stock.__name__, (stock, ServedEmbedding), {})
    )
    module._engine = engine
    module._device = torch_device(engine.info.device)
    module._table = table
    module._group = group if engine.checkpoint.tables[table].heads > 1 else None


def torch_device(name: str) -> torch.device:
    return torch.device("cpu" if name == "host" else name)
