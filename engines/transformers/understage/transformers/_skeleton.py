"""Takes the served weights out of a model, before transformers loads the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import transformers

from .._adapters.schemes import Scheme
from .._errors import CheckpointError, UnsupportedError
from .._native import Checkpoint
from ._claims import BankClaim, Conversions, claim_banks, claim_tables, is_of_table, parameter_names
from ._dense import changes_no_weight, dense_weights


@dataclass(frozen=True)
class Skeleton:
    """A model that lacks its tables and experts, and has no engine yet."""

    model: Any
    banks: list[BankClaim]
    tables: list[str]
    """The names of their modules."""
    has_odd_offsets: bool
    """Whether a served tensor starts at an offset that does not suit its type."""

    def served_weights(self) -> list[str]:
        experts = [
            f"{claim.name}.{parameter}"
            for claim in self.banks
            for parameter in parameter_names(self.model.get_submodule(claim.name))
        ]
        return experts + [f"{name}.weight" for name in self.tables]


def load_skeleton(
    stock: Any,
    folder: Path,
    checkpoint: Checkpoint,
    scheme: Scheme,
    bit_equal: bool,
    admit: Callable[[Skeleton], object],
    **options: Any,
) -> Skeleton:
    """`admit` may refuse the model while its weights are still on the meta device."""
    external = checkpoint.external_tensors()
    left_out = {tensor.name for tensor in external}
    left_out.update(filter(changes_no_weight, checkpoint.companion_tensors))
    skeletons: list[Skeleton] = []

    def load_weights(
        model: Any, _state: None, files: Sequence[str], settings: Any, *others: Any
    ) -> Any:
        for path in {tensor.path for tensor in external} - set(map(Path, files)):
            raise CheckpointError(f"{path} would be served, but transformers loads {files[0]}")
        conversions = Conversions(model, settings.weight_mapping or ())
        banks = claim_banks(model, checkpoint, conversions, scheme, bit_equal)
        has_odd_offsets = any(tensor.offset % 2 for tensor in external)
        skeleton = Skeleton(model, banks, claim_tables(model, checkpoint), has_odd_offsets)
        for name in skeleton.served_weights():
            _empty(model, name)
        admit(skeleton)
        skeletons.append(skeleton)

        def is_served(tensor: str) -> bool:
            return tensor in left_out or is_of_table(tensor)

        with dense_weights(files, is_served, scheme) as weights:
            return stock._load_pretrained_model(model, weights, files, settings, *others)

    # Unlike a patch, a subclass affects no other model. It has the stock name and module, by which
    # transformers finds the checkpoint's conversions.
    members = {"_load_pretrained_model": staticmethod(load_weights), "__module__": stock.__module__}
    subclass: Any = type(stock.__name__, (stock,), members)
    model = subclass.from_pretrained(folder, **options)
    model.__class__ = stock
    if [skeleton.model for skeleton in skeletons] != [model]:
        raise UnsupportedError(
            f"transformers {transformers.__version__} loads {stock.__name__} in an unknown way"
        )
    # The subclass lives until the next collection of garbage, and must not keep the model.
    loaded = skeletons.pop()
    for name in loaded.served_weights():
        if model.get_parameter_or_buffer(name).numel():
            raise UnsupportedError(f"{name} is served, but transformers has loaded it too")
    return loaded


def _empty(model: Any, name: str) -> None:
    """Leaves an empty buffer, which follows `to` and so gives the model's type and device."""
    owner, _, member = name.rpartition(".")
    module = model.get_submodule(owner)
    parameter = getattr(module, member)
    delattr(module, member)
    empty = parameter.new_empty(0, *parameter.shape[1:]).detach()
    module.register_buffer(member, empty, persistent=False)
    model.all_tied_weights_keys.pop(name, None)
    # Otherwise transformers would try to zero the padding row.
    if isinstance(module, torch.nn.Embedding):
        module.padding_idx = None
