"""A rank's share of a table whose ids the server computes, and the engine that reads it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .._errors import CheckpointError, UnsupportedError
from .._native import Checkpoint, Engine, Ticket, _Config

ENGRAM_FP8 = "e4m3_e8m0_32_row264"
ENGRAM_FP4 = "e2m1_e8m0_32"


class TableShare:
    """A rank's run of the heads of one table. Heads share no rows, so each row has one reader."""

    engine: Engine
    index: int
    """Among the checkpoint's tables."""

    def __init__(
        self, module: str, shape: tuple[int, int, int], encoding: str | None, group: Any
    ) -> None:
        """The server expects the (rows, heads, width) of `shape`, and `encoding` unless it is None.

        `module` has the layer in its name, and `group` is the server's tensor-parallel group.
        """
        self._module = module
        self._shape = shape
        self._encoding = encoding
        heads = shape[1]
        # The ranks' parts must be equal to be gathered, so the last ones may have padding.
        self.padded_heads: int = -(-heads // group.world_size)
        start = group.rank_in_group * self.padded_heads
        self.heads = range(heads)[start : start + self.padded_heads]

    def own(self, ids: torch.Tensor) -> torch.Tensor:
        """This rank's columns of [token, head]."""
        return ids[:, self.heads.start : self.heads.stop]

    def submit(self, own_ids: torch.Tensor, out: torch.Tensor) -> Ticket[torch.Tensor] | None:
        """Starts decoding rows into [token, padded head, value] on the host.

        Returns None if they are there already.
        """
        if own_ids.numel() == 0:
            return None
        out = out[:, : len(self.heads)]
        if out.is_contiguous() and own_ids.min() >= 0:
            return self.engine.submit_rows(own_ids, table=self.index, out=out)
        # Padding leaves gaps between the tokens, which the engine does not write around. And the
        # steps with which a server warms up have ids of -1, which stand for rows of zeros.
        out.zero_()
        if (is_row := own_ids >= 0).any():
            rows = self.engine.rows(own_ids[is_row], table=self.index, dtype="bf16")
            out[is_row] = torch.from_dlpack(rows)
        return None

    def find(self, checkpoint: Checkpoint) -> None:
        layers = [table.layer for table in checkpoint.tables]
        match = re.search(r"layers\.(\d+)\.", self._module)
        if match is None or int(match[1]) not in layers:
            raise CheckpointError(
                f"the checkpoint has no table for {self._module}, only for layers {layers}"
            )
        self.index = layers.index(int(match[1]))
        table = checkpoint.tables[self.index]
        stored = (table.encoding, table.rows, table.heads, table.width)
        expected = (self._encoding or table.encoding, *self._shape)
        if stored != expected:
            describe = "{} with {} rows, {} heads and a width of {}".format
            raise CheckpointError(
                f"the table of {self._module} is stored as {describe(*stored)}, but the model "
                f"expects {describe(*expected)}"
            )


def claim_tables(model: torch.nn.Module, checkpoint: Checkpoint) -> list[TableShare]:
    """The `share` of every module that has one. Each then needs its `engine`."""
    candidates = (getattr(module, "share", None) for module in model.modules())
    shares = [share for share in candidates if isinstance(share, TableShare)]
    for share in shares:
        share.find(checkpoint)
    for index, table in enumerate(checkpoint.tables):
        if all(share.index != index for share in shares):
            raise UnsupportedError(
                f"{type(model).__name__} has not claimed the table of layer {table.layer}"
            )
    return shares


def serve_tables(shares: Sequence[TableShare], checkpoint: Checkpoint, config: _Config) -> Engine:
    engine = _native.open(checkpoint, config=config)
    for share in shares:
        share.engine = engine
    return engine
