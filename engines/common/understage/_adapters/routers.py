"""Guesses a layer's experts, by running its router on the input of the layer before.

The hidden state changes little from one layer to the next. The engine measures which guesses are
worth reading.
"""

from __future__ import annotations

from typing import Any

import torch

# A batch of more tokens needs too many of the next layer's experts for guesses to help.
MAX_GUESSING_TOKENS = 8


def find_router(model: Any, experts_name: str, experts: int, width: int) -> torch.nn.Module | None:
    """The module beside the experts whose weight has a row for each, if there is only one."""
    parent = model.get_submodule(experts_name.rpartition(".")[0])
    found = [
        module
        for name, module in parent.named_modules()
        if ("gate" in name or "router" in name)
        and not name.endswith("gate_proj")
        and getattr(getattr(module, "weight", None), "shape", None) == (experts, width)
    ]
    return found[0] if len(found) == 1 else None


def guess(router: Any, hidden_states: torch.Tensor, top_k: int) -> torch.Tensor:
    """Ids for each token, with all the likeliest first.

    It leaves out what only some architectures add, such as groups of experts. The router itself is
    not called, because that would run its hooks, and may draw random numbers.
    """
    inputs = hidden_states.to(router.weight.dtype)
    scores = torch.nn.functional.linear(inputs, router.weight, getattr(router, "bias", None))
    if (correction := getattr(router, "e_score_correction_bias", None)) is not None:
        scores = scores.sigmoid() + correction
    return scores.topk(top_k).indices.T.flatten()
