"""Qwen's n-gram table. vLLM hashes before each step, and scales or decodes the rows in it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from vllm.distributed import get_tp_group
from vllm.models.qwen4_exp.nvidia.ngram_embedding import Qwen4ExpPLEDiskOffloadEmbedding

from .._adapters.tables import TableShare
from ._host import VLLM, replacing_layer

# Our names for the types of vLLM's `weight`.
_ENCODINGS = {
    torch.float8_e4m3fn: "e4m3",
    torch.uint8: "nvfp4",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
}


class ServedRows(Qwen4ExpPLEDiskOffloadEmbedding):
    """Its base allocates no table, and has the fixed buffers that the model's graphs read."""

    def __init__(self, rows: int, width: int, *, prefix: str, **options: Any) -> None:
        super().__init__(rows, width, prefix=prefix, **options)
        VLLM.check_attributes(self, "_host_ids", "_pin_memory", "_planes")
        max_tokens, heads = self._host_ids.shape
        self._group = get_tp_group()
        encoding = _ENCODINGS[self.weight.dtype]
        self.share = TableShare(prefix, (rows, heads, width), encoding, self._group)

        # A stored row is its codes and then, in NVFP4, their scales. vLLM keeps those apart.
        self._staged = [staged.view(torch.uint8) for staged, _ in self._planes.values()]
        self._plane_bytes = [staged.shape[-1] for staged in self._staged]
        shape = (max_tokens, self.share.padded_heads, sum(self._plane_bytes))
        self._read = torch.zeros(
            shape, dtype=torch.uint8, device="cpu", pin_memory=self._pin_memory
        )
        # Slicing these at each step is several times quicker in NumPy than in torch.
        self._own_ids = self.share.own(self._host_ids).numpy()
        self._own_rows = self._read.numpy()[:, : len(self.share.heads)]
        # The slices in torch are kept while the steps have one size, as in decode they mostly do.
        self._step_tokens = -1

    def bind_file_shards(self) -> None:
        """The engine has found the shards, and the loader passes none of them on."""

    def stage_rows(self, num_tokens: int) -> None:
        share = self.share
        if num_tokens and share.heads:
            ids, out = self._own_ids[:num_tokens], self._own_rows[:num_tokens]
            if out.flags.c_contiguous:
                share.engine.rows(ids, table=share.index, dtype="raw", out=out)
            else:
                # Padding leaves gaps between the tokens, which the engine does not write around.
                out[...] = share.engine.rows(ids, table=share.index, dtype="raw")
        if num_tokens != self._step_tokens:
            self._step_tokens = num_tokens
            self._step_rows = self._read[:num_tokens]
            self._step_staged = [staged[:num_tokens] for staged in self._staged]
        rows = self._step_rows
        if self._group.world_size > 1:
            device, heads = self._staged[0].device, self._staged[0].shape[1]
            rows = self._group.all_gather(rows.to(device, non_blocking=True), dim=1)[:, :heads]
        parts = rows.split(self._plane_bytes, dim=-1) if len(self._staged) > 1 else (rows,)
        for staged, part in zip(self._step_staged, parts):
            self._copy(staged, part)


def replacing() -> AbstractContextManager[None]:
    return replacing_layer(ServedRows)
