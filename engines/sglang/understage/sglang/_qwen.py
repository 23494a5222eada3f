"""Qwen's n-gram table."""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager
from typing import Any

import torch

from sglang.srt.models import qwen4_exp

from .._adapters.hosts import rebinding
from ._rows import ServedRows


class ServedNGramEmbedding(qwen4_exp.Qwen4ExpNGramEmbedding):
    def __init__(self, config: Any, *arguments: Any, prefix: str, **options: Any) -> None:
        def serve(skeleton: Any, **_storage: object) -> ServedRows:
            shape = (skeleton.num_embeddings, self.ngram_heads, skeleton.embedding_dim)
            rows = ServedRows(f"{prefix}.ngram_embedding", shape)
            # SGLang multiplies the rows by this. The engine has applied the stored scale already.
            rows.weight_scale = torch.ones(1, dtype=torch.bfloat16)
            return rows

        # With this, SGLang builds a skeleton of the table and hands it to its offloading class.
        # Only this module is told so. The layer around it would otherwise ask for the rows on a
        # second stream, through methods that only that class has.
        config = copy.copy(config)
        config.ple_offload_embedding = True
        with rebinding(qwen4_exp, "Qwen4ExpPinnedHostEmbedding", serve):
            super().__init__(config, *arguments, prefix=prefix, **options)


def replacing(text_config: Any) -> AbstractContextManager[None]:
    text_config.ple_offload_embedding = False
    return rebinding(qwen4_exp, "Qwen4ExpNGramEmbedding", ServedNGramEmbedding)


def is_of_table(tensor: str) -> bool:
    """That includes its scales."""
    return ".ngram_embedding." in tensor
