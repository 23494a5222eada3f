"""`prefer_resident`: gives each router's scores to the core's rule while the router runs.

The rule changes the result of the router's own `topk`, so the router's own code derives the
weights. Each router is tried when the model is loaded, and refused unless that works.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._adapters.routers import find_router
from .._errors import UnsupportedError
from .._native import Engine, _prefer_resident
from ._claims import BankClaim

# It takes one token's scores, weights and chosen ids, and gives the ids to use.
_Rule = Callable[[list[float], list[float], list[int]], list[int]]
_ACTIVATIONS = ("softmax", "sigmoid", "sqrt")
_TRIAL_TOKENS = 4
_TRIAL_ERRORS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)
# Weights in bfloat16 have 8 bits.
_TOLERANCE = 0.02


class _Choosing(TorchFunctionMode):
    """Follows one call of a router for one token, on this thread."""

    def __init__(self, experts: int, rule: _Rule) -> None:
        super().__init__()
        self._experts, self._rule = experts, rule
        self._activated: torch.Tensor | None = None
        self._excluded: torch.Tensor | None = None

    def __torch_function__(
        self, function: Any, _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **options or {})
        name = getattr(function, "__name__", "")
        if name not in (*_ACTIVATIONS, "masked_fill", "topk"):
            return result
        given = arguments[0] if arguments else None
        if not isinstance(given, torch.Tensor) or not (
            given.numel() == given.shape[-1] == self._experts
        ):
            return result
        if name == "topk":
            # A router ranks the experts within its groups in three dimensions, even if it has one.
            return self._choose(given, result.indices) if given.ndim == 2 else result
        if name == "masked_fill":
            # Some routers give 0 to the experts outside the chosen groups.
            self._excluded = arguments[1] if arguments[1:] else options["mask"]
        else:
            self._activated = result
        return result

    def _choose(self, sorted_by: torch.Tensor, ids: torch.Tensor) -> Any:
        scores, weights = sorted_by.float(), self._activated
        if weights is None:
            scores = weights = scores.softmax(-1)
        if self._excluded is not None:
            scores = scores.masked_fill(self._excluded, -torch.inf)
        chosen = self._rule(*(each.flatten().tolist() for each in (scores, weights, ids)))
        ids = ids.new_tensor(chosen).view_as(ids)
        return torch.return_types.topk((sorted_by.gather(-1, ids), ids))


def find_routers(model: Any, claims: Sequence[BankClaim]) -> list[torch.nn.Module]:
    """The router of each claim. It refuses a model that has one of an unknown form."""
    routers = []
    for claim in claims:
        experts, width = claim.bank.experts, claim.down.outputs
        block = model.get_submodule(claim.name.rpartition(".")[0])
        projection = find_router(model, claim.name, experts, width)
        router = next((each for each in block.children() if projection in each.modules()), None)
        if router is None or projection is None:
            raise _refusal(claim, block, "no module beside them has a row for each")
        try:
            trial = partial(_try_out, router, block, projection.get_parameter("weight"))
            try:
                trial((1, width))
            except _TRIAL_ERRORS:
                # A few routers are given a batch of sequences.
                trial((1, 1, width))
        except _TRIAL_ERRORS as reason:
            raise _refusal(claim, router, reason) from None
        routers.append(router)
    return routers


def _refusal(claim: BankClaim, module: torch.nn.Module, reason: object) -> UnsupportedError:
    return UnsupportedError(
        f"prefer_resident cannot follow the router of {claim.name} ({type(module).__name__}): "
        f"{reason}; leave it out"
    )


@torch.no_grad()
def _try_out(
    router: Any, block: torch.nn.Module, matrix: torch.Tensor, shape: tuple[int, ...]
) -> None:
    """Replaces a choice of some random tokens, and checks what the router makes of that."""
    experts = len(matrix)
    # Some blocks hold the router's bias, and pass it under the same name.
    _, *others = inspect.signature(router.forward).parameters.values()
    extra = {each.name: getattr(block, each.name) for each in others if hasattr(block, each.name)}
    for each in others:
        if each.default is each.empty and each.name not in extra:
            raise ValueError(f"it chooses by {each.name}")
    # At this size the logits are far enough apart to tell one form from another.
    tokens = torch.randn(_TRIAL_TOKENS, *shape, generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(matrix) / matrix.norm(dim=1).mean().clamp(min=1e-6)
    seen: list[tuple[torch.Tensor, torch.Tensor, list[int]]] = []

    def replace_last(scores: list[float], weights: list[float], ids: list[int]) -> list[int]:
        rest = [each for each in range(experts) if each not in ids]
        ids[-1] = max(rest, key=scores.__getitem__, default=ids[-1])
        seen.append((torch.tensor(scores), torch.tensor(weights), ids))
        return ids

    for number, token in enumerate(tokens):
        with _Choosing(experts, replace_last):
            outputs = router.forward(token, **extra)
        if len(seen) != number + 1:
            raise ValueError("it does not choose by one top-k of the experts' scores")
        _, weights, ids = seen[-1]
        *_, used_weights, used_ids = (each.flatten().cpu() for each in outputs)
        if used_ids.tolist() != ids:
            raise ValueError("its ids are not those of its top-k")
        # Gemma scales each expert's output here, which says nothing of the token's preference.
        scales = getattr(router, "per_expert_scale", torch.ones(experts)).cpu()
        found, expected = used_weights.float() / scales[ids], weights[ids]
        if not torch.allclose(found / found.sum(), expected / expected.sum(), _TOLERANCE, 1e-4):
            raise ValueError("its weights are not a softmax or a sigmoid of its logits")
    biases = torch.stack([scores - weights for scores, weights, _ in seen])
    spread = (biases - biases.amax(0)).nan_to_num(nan=0, neginf=0)
    if spread.min() < -_TOLERANCE * max(1, biases.max()):
        raise ValueError("it does not choose by its weights, with or without a bias")


def apply_preference(
    routers: Sequence[torch.nn.Module], claims: Sequence[BankClaim], engine: Engine
) -> None:
    for router, claim in zip(routers, claims):
        rule = partial(_prefer_resident, engine, claim.bank.layer)
        router.forward = _with_rule(router.forward, claim.bank.experts, rule)


def _with_rule(forward: Callable[..., Any], experts: int, rule: _Rule) -> Any:
    @torch.compiler.disable
    @wraps(forward)
    def choose(hidden_states: torch.Tensor, *others: Any, **named: Any) -> Any:
        # Generation is a pass of one token.
        if hidden_states.numel() != hidden_states.shape[-1]:
            return forward(hidden_states, *others, **named)
        with _Choosing(experts, rule):
            return forward(hidden_states, *others, **named)

    return choose
