"""Keeps a server's loader from mapping a file that is mostly served.

The safetensors package maps a whole file as private memory, and Linux refuses that for a file that
is larger than the machine's memory. Each of DeepSeek V4.1's tables is in a file of 100 GB.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from safetensors import safe_open

from .._errors import CheckpointError
from .._native import Checkpoint
from .._records import ExternalTensor, RowsRole
from .hosts import rebinding

# A file with less in it than this is left to the server, whose ranks then read only their slices.
_LARGE_BYTES = 8 << 30
# Those of served experts. The tensors of a table are dropped, whatever their type.
_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
}


@contextmanager
def without_large_mappings(
    module: object, iterators: Sequence[str], served: Iterable[ExternalTensor]
) -> Iterator[None]:
    """`iterators` name the functions of `module` that yield the tensors in a list of files.

    If one is called meanwhile, it gives a large file's served tensors without any memory.
    """
    names = set()
    sizes: Counter[os.PathLike[str]] = Counter()
    for tensor in served:
        names.add(tensor.name)
        sizes[tensor.path] += tensor.nbytes
    large = {os.path.realpath(path) for path, size in sizes.items() if size >= _LARGE_BYTES}
    with ExitStack() as stack:
        for name in iterators:
            replacement = partial(_iterate, getattr(module, name), large, names)
            stack.enter_context(rebinding(module, name, replacement))
        yield


def table_tensors(folder: str) -> list[ExternalTensor]:
    """A draft model may lie in its target's checkpoint, beside tables that it never loads."""
    try:
        checkpoint = Checkpoint(folder)
    except CheckpointError:
        # It holds nothing that we serve. If it is damaged, the server's loader says so.
        return []
    return [
        tensor
        for tensor in checkpoint.external_tensors()
        if any(isinstance(role, RowsRole) for role in checkpoint.roles_of(tensor.name))
    ]


def _iterate(
    stock: Callable[..., Iterable[tuple[str, torch.Tensor]]],
    large: set[str],
    served: set[str],
    files: Sequence[str],
    *arguments: Any,
    **options: Any,
) -> Iterator[tuple[str, torch.Tensor]]:
    unmapped = [path for path in files if os.path.realpath(path) in large]
    if mapped := [path for path in files if path not in unmapped]:
        yield from stock(mapped, *arguments, **options)
    for path in unmapped:
        with safe_open(path, "pt", backend="pread") as file:
            for name in file.offset_keys():
                if name in served:
                    stored = file.get_slice(name)
                    dtype = _TYPES.get(stored.get_dtype(), torch.uint8)
                    yield name, torch.empty(stored.get_shape(), dtype=dtype, device="meta")
                else:
                    yield name, file.get_tensor(name)
