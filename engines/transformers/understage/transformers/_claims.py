"""Finds the module that each bank and table belongs to, and refuses what would be left over.

transformers' own conversions say which parameter a stored tensor would become, and how. So no
architecture is named here.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from transformers import core_model_loading as loading

from .._adapters.schemes import Scheme
from .._errors import CheckpointError, UnsupportedError
from .._native import Checkpoint
from .._records import ExpertBank, Plane
from ._dense import changes_no_weight
from ._forms import Form, Stored, stacked_shape
from ._projections import Projection

_PROJECTIONS = ("gate_up", "gate", "up", "down")
# The operations that stack the experts, and put the up projection below the gate.
_JOINS = (("MergeModulelist", 0), ("Concatenate", 1))
_TABLE_MODULES = ("ngram_embedding", "embed_tokens_per_layer")


@dataclass(frozen=True)
class BankClaim:
    bank: ExpertBank
    name: str
    """The stock module's."""
    first: Projection
    down: Projection


@dataclass(frozen=True)
class Conversion:
    parameter: str | None
    """The one that a stored tensor goes to, if any."""
    operations: Sequence[Any] = ()
    comes_first: bool = True
    """Whether it leads the tensors that are joined into that parameter."""


class Conversions:
    """What transformers would do with a stored tensor."""

    def __init__(self, model: Any, transforms: Sequence[Any]) -> None:
        self._renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        self._converters = [
            each for each in transforms if isinstance(each, loading.WeightConverter)
        ]
        self._prefix = model.base_model_prefix
        self._weights = model.state_dict()

    def of(self, tensor: str) -> Conversion:
        for rules in ((self._renamings, self._converters), ([], [])):
            target, pattern = loading.rename_source_key(tensor, *rules, self._prefix, self._weights)
            if target in self._weights:
                used = [each for each in self._converters if pattern in each.source_patterns]
                if not used:
                    return Conversion(target)
                return Conversion(
                    target, used[-1].operations, used[-1].source_patterns[0] == pattern
                )
        return Conversion(None)


def is_on_registry(module: torch.nn.Module) -> bool:
    """transformers' `use_experts_implementation` gives a module these."""
    return all(hasattr(module, name) for name in ("_apply_gate", "has_gate", "is_transposed"))


def parameter_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def is_of_table(tensor: str) -> bool:
    return any(f"{module}." in tensor for module in _TABLE_MODULES)


def claim_tables(model: Any, checkpoint: Checkpoint) -> list[str]:
    """The name of each table's module."""
    modules = {
        name: module for name, module in model.named_modules() if name.endswith(_TABLE_MODULES)
    }
    claims = []
    for table in checkpoint.tables:
        # Gemma's table is in no layer.
        name = _only(modules, table.layer if table.vocab_size else None)
        if name is None or not isinstance(module := modules.pop(name), torch.nn.Embedding):
            raise UnsupportedError(
                f"{type(model).__name__} has no embedding for the table of layer {table.layer}"
            )
        _check_shape(name, (table.rows, table.width), tuple(module.weight.shape))
        claims.append(name)
    for name in modules:
        raise _not_served(name, checkpoint)
    return claims


def claim_banks(
    model: Any, checkpoint: Checkpoint, conversions: Conversions, scheme: Scheme, bit_equal: bool
) -> list[BankClaim]:
    modules = {name: module for name, module in model.named_modules() if is_on_registry(module)}
    claims = []
    for bank in (*checkpoint.expert_banks, *checkpoint.chunk_banks):
        tensor = bank.planes[0].tensor
        target = conversions.of(_plain_name(tensor)).parameter
        name = target.rpartition(".")[0] if target else None
        # Quantisers give each expert its own tensors, even in a model that knows only stacked ones.
        if name is None and _is_of_one_expert(tensor):
            name = _only(modules, bank.layer)
        if name is None or name not in modules:
            raise UnsupportedError(
                f"{type(model).__name__} has no module on transformers' registry of experts for "
                f"tensor {tensor}"
            )
        module = modules.pop(name)
        if module.config._experts_implementation == "eager":
            raise UnsupportedError(
                f"{type(module).__name__} has arithmetic of its own, called eager"
            )
        first, down = (
            _projection(bank, f"{name}.{parameter}", module, conversions, scheme, bit_equal)
            for parameter in parameter_names(module)
        )
        for plane in bank.planes:
            if _split(plane)[0] not in (*first.forms, *down.forms):
                raise UnsupportedError(f"{name} has no place for tensor {plane.tensor}")
        claims.append(BankClaim(bank, name, first, down))
    by_name = {claim.name: claim for claim in claims}
    configs = {id(model.get_submodule(name).config) for name in by_name}
    for name, module in modules.items():
        # An encoder and a decoder may share their experts.
        tied = (
            model.all_tied_weights_keys.get(f"{name}.{each}", "")
            for each in parameter_names(module)
        )
        source, other_source = (parameter.rpartition(".")[0] for parameter in tied)
        if source == other_source and source in by_name:
            claims.append(replace(by_name[source], name=name))
        # A vision or speech tower has its own config, and a note says that its experts are loaded.
        elif not (checkpoint.notes and configs and id(module.config) not in configs):
            raise _not_served(name, checkpoint)
    for tensor in checkpoint.companion_tensors:
        if not changes_no_weight(tensor) and conversions.of(tensor).parameter is None:
            raise UnsupportedError(f"{type(model).__name__} would ignore tensor {tensor}")
    return claims


def _not_served(module: str, checkpoint: Checkpoint) -> CheckpointError:
    if checkpoint.notes:
        return UnsupportedError(f"{module} would be loaded whole: {'; '.join(checkpoint.notes)}")
    return CheckpointError(f"the checkpoint has no tensors for {module}")


def _projection(
    bank: ExpertBank,
    parameter: str,
    module: Any,
    conversions: Conversions,
    scheme: Scheme,
    bit_equal: bool,
) -> Projection:
    member = parameter.rpartition(".")[2]
    experts, *shape = getattr(module, member).shape
    inputs = shape[not module.is_transposed]
    parts: dict[str, dict[str, Stored]] = {}
    for plane in bank.planes:
        name, key = _split(plane)
        if (name == "down") == (member == "down_proj") and not changes_no_weight(plane.name):
            parts.setdefault(name, {})[key] = Stored(plane.tensor, plane.encoding, plane.shape)
    forms = {name: Form(own, scheme, inputs) for name, own in parts.items()}
    tensor = next(iter(parts.values()))[""].tensor
    conversion = conversions.of(_plain_name(tensor))
    if conversion.parameter not in (parameter, None):
        raise UnsupportedError(
            f"tensor {tensor} goes to {conversion.parameter}, expected {parameter}"
        )
    has_gate_first = module.has_gate and module.is_concatenated and conversion.comes_first
    if len(forms) == 2 and not has_gate_first:
        raise UnsupportedError(f"{parameter} does not have a gate's rows and then an up's")

    stored_shape = stacked_shape(forms)
    is_plain = all(form.is_plain for form in forms.values())
    is_in_by_out = module.is_transposed
    alternates = False
    for operation in conversion.operations:
        kind = type(operation).__name__
        dimension = getattr(operation, "dim", None)
        if kind == "Transpose" and {operation.dim0, operation.dim1} == {1, 2}:
            # With `check_dims`, a tensor that already has the parameter's shape is left alone.
            if not (operation.check_dims and stored_shape == tuple(shape)):
                is_in_by_out = not is_in_by_out
        elif (kind, dimension, member) == (
            "Interleave",
            1,
            "gate_up_proj",
        ) and not operation.inverse:
            alternates = True
        elif not ((kind, dimension) in _JOINS or ("Dequantize" in kind and is_plain)):
            raise UnsupportedError(f"transformers applies {kind} to tensor {tensor}")
    # These are always stored as a linear layer's weight is.
    if _is_of_one_expert(tensor) or tensor.endswith("_blocks"):
        is_in_by_out = False

    is_transposed = is_in_by_out != module.is_transposed
    as_parameter = stored_shape[::-1] if is_transposed else stored_shape
    _check_shape(parameter, (bank.experts, *as_parameter), (experts, *shape))
    if is_in_by_out and (len(forms) == 2 or alternates):
        raise UnsupportedError(f"tensor {tensor} is transposed, and its gate and up are rearranged")
    return Projection(forms, is_in_by_out, is_transposed and bit_equal, alternates)


def _split(plane: Plane) -> tuple[str, str]:
    """Its projection, and the rest of its name."""
    projection = next(name for name in _PROJECTIONS if plane.name.startswith(name))
    return projection, plane.name[len(projection) :]


def _plain_name(tensor: str) -> str:
    """What a quantised weight is called when it is not quantised."""
    return re.sub(r"_(packed|blocks)$", "", tensor)


def _is_of_one_expert(tensor: str) -> bool:
    return re.search(r"experts\.\d+\.", tensor) is not None


def _only(names: Iterable[str], layer: int | None) -> str | None:
    """The one name that is in `layer`, or in any if that is None."""
    found = [name for name in names if layer is None or f"layers.{layer}." in name]
    return found[0] if len(found) == 1 else None


def _check_shape(name: str, stored: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if stored != expected:
        raise CheckpointError(f"{name} is stored as {stored}, but the model expects {expected}")
