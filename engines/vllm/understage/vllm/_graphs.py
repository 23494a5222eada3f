"""Keeps work that needs the host out of vLLM's breakable CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from vllm.compilation.breakable_cudagraph import (
    BreakableCUDAGraphCapture,
    eager_break_during_capture,
)
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from .._errors import UnsupportedError


def between_graphs(function: Callable[..., None]) -> Callable[..., None]:
    """A captured step stops for `function` at each replay. It must write its results in place."""

    def call(*arguments: Any) -> None:
        capture = BreakableCUDAGraphCapture.current()
        if capture is None:
            function(*arguments)
        elif capture._capturing:
            raise UnsupportedError(
                "vLLM is capturing a FULL CUDA graph, expected PIECEWISE; try --enforce-eager"
            )
        # Otherwise this is the break in a capture. The kernels before it were recorded and not run,
        # so the ids are whatever their memory held, and nothing is read for them.

    wrapped: Callable[..., None] = eager_break_during_capture(call)
    return wrapped


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Waits for the stream, so any earlier upload from a host buffer has finished too."""
    with gpu_sync_allowed():
        return tensor.cpu()
