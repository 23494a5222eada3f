"""A rank's share of a table whose ids the server computes, and the engine that reads it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .._errors import CapacityError, CheckpointError, UnsupportedError
from .._native import Checkpoint, Engine, Ticket
from .reports import in_mib
from .settings import Settings

ENGRAM_FP8 = "e4m3_e8m0_32_row264"
ENGRAM_FP4 = "e2m1_e8m0_32"
# Beside experts, the row cache gets the share that a single engine would give it.
_ROW_CACHE_SHARE = 32
_MAX_ROW_CACHE_MIB = 256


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


def serve_tables(
    model: torch.nn.Module, checkpoint: Checkpoint, settings: Settings, has_experts: bool = False
) -> Engine:
    """Gives an engine on the host to every module that has a `share`."""
    candidates = (getattr(module, "share", None) for module in model.modules())
    shares = [share for share in candidates if isinstance(share, TableShare)]
    _claim_all(type(model).__name__, shares, checkpoint)
    engine = _open(checkpoint, settings, has_experts)
    for share in shares:
        share.engine = engine
    return engine


def _claim_all(model: str, shares: Sequence[TableShare], checkpoint: Checkpoint) -> None:
    for share in shares:
        share.find(checkpoint)
    for index, table in enumerate(checkpoint.tables):
        if all(share.index != index for share in shares):
            raise UnsupportedError(f"{model} has not claimed the table of layer {table.layer}")


def _open(checkpoint: Checkpoint, settings: Settings, has_experts: bool) -> Engine:
    config: dict[str, Any] = {**settings.config, "experts": None}
    options: dict[str, Any] = {
        key: value
        for key in ("disk_cache", "disk_cache_size")
        if (value := getattr(settings, key)) is not None
    }
    if settings.memory is not None and has_experts:
        cache_mib = min((settings.memory // _ROW_CACHE_SHARE) >> 20, _MAX_ROW_CACHE_MIB)
        config["rows"] = {"cache_mib": cache_mib, **config["rows"]}
        needed = sum(_native.plan(checkpoint, config=config, **options).host.values())
        if needed >= settings.memory:
            raise CapacityError(
                f"understage.memory is {in_mib(settings.memory)}, expected more than the "
                f"{in_mib(needed)} that the tables alone take"
            )
    elif settings.memory is not None:
        config["experts"] = {"layers": []}
        options["memory"] = settings.memory
    return _native.open(checkpoint, config=config, **options)
