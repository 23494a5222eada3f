"""The weights that transformers loads: all that is not served, with quantised ones decoded."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from .._adapters.schemes import Scheme
from .._errors import UnsupportedError
from ._forms import DIVISOR, MULTIPLIER, SCALE, WEIGHT, Form, Stored, decode

_INDEX = "model.safetensors.index.json"
_WEIGHTS = ("weight", "weight_packed")
_PARTS = {
    **dict.fromkeys(_WEIGHTS, WEIGHT),
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scale", "qscale_weight"), SCALE),
    "weight_scale_2": MULTIPLIER,
    "weight_global_scale": DIVISOR,
}
# These are for quantised activations. Ours stay in the model's type.
_FOR_ACTIVATIONS = (
    "activation_scale",
    "input_amax",
    "input_global_scale",
    "input_scale",
    "input_zero_point",
    "k_scale",
    "qscale_act",
    "v_scale",
)


def changes_no_weight(tensor: str) -> bool:
    """For a tensor that is stored beside a quantised weight."""
    return tensor.endswith((*_FOR_ACTIVATIONS, "weight_shape"))


@dataclass(frozen=True)
class _Unread:
    """transformers takes `[...]` of each tensor that the model has a place for, and of no other."""

    read: Callable[[], torch.Tensor]

    def __getitem__(self, _everything: object) -> torch.Tensor:
        return self.read()


@contextmanager
def dense_weights(
    files: Sequence[str], is_served: Callable[[str], bool], scheme: Scheme
) -> Iterator[dict[str, _Unread]]:
    """A state dict for transformers' loader."""
    with ExitStack() as stack:
        # Mapped weights could be evicted, and the kernel would read the experts around them.
        opened = {
            path: stack.enter_context(safe_open(path, "pt", backend="pread")) for path in files
        }
        homes = _homes(Path(files[0]).parent, opened)
        modules: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for name in homes:
            if not is_served(name):
                module, _, member = name.rpartition(".")
                modules[module][member] = name
        weights: dict[str, _Unread] = {}
        for module, members in modules.items():
            weights.update(_weights_of(module, members, homes, scheme))
        try:
            yield weights
        except BaseException:
            # A loader that fails does not wait for its threads, and a file that one of them is
            # reading cannot be closed. Each file closes when its last reference goes.
            stack.pop_all()
            raise


def _homes(folder: Path, opened: dict[str, Any]) -> dict[str, Any]:
    """The file of each tensor. As in the engine, the index decides between two."""
    homes = {name: file for file in opened.values() for name in file.keys()}  # noqa: SIM118
    has_duplicates = len(homes) < sum(len(file.keys()) for file in opened.values())
    if has_duplicates and (folder / _INDEX).is_file():
        listed = json.loads((folder / _INDEX).read_bytes())["weight_map"]
        for path, file in opened.items():
            own = [name for name in file.keys() if folder / listed.get(name, "") == Path(path)]  # noqa: SIM118
            homes.update(dict.fromkeys(own, file))
    return homes


def _weights_of(
    module: str, members: dict[str, str], homes: dict[str, Any], scheme: Scheme
) -> dict[str, _Unread]:
    """One module's. A refusal waits for the read, because a draft layer is never read."""

    def describe(name: str) -> Stored:
        header = homes[name].get_slice(name)
        return Stored(name, header.get_dtype(), tuple(header.get_shape()))

    def read(name: str) -> torch.Tensor:
        return homes[name].get_tensor(name)

    def read_plain(name: str) -> torch.Tensor:
        if (stored := describe(name)).encoding.startswith(("F8", "F4")):
            raise stored.refusal("a matrix with scales")
        return read(name)

    def read_quantised() -> torch.Tensor:
        parts: dict[str, Stored] = {}
        for member, name in members.items():
            if member != "bias" and not changes_no_weight(name):
                key = _PARTS.get(member, member)
                if parts.setdefault(key, describe(name)).tensor != name:
                    raise UnsupportedError(f"tensor {name} competes with {parts[key].tensor}")
        columns = int(read(members["weight_shape"])[-1]) if "weight_shape" in members else None
        form = Form(parts, scheme, columns)
        # The loader rounds these to the parameter's type.
        values = torch.empty(form.shape, dtype=torch.float32, device="cpu")
        decode({"": form}, {key: read(part.tensor) for key, part in parts.items()}, values)
        return values

    weight = next((members[member] for member in _WEIGHTS if member in members), None)
    has_codes = weight and describe(weight).encoding not in ("BF16", "F16", "F32", "F64")
    if not has_codes:
        return {name: _Unread(partial(read_plain, name)) for name in members.values()}
    weights = {f"{module}.weight": _Unread(read_quantised)}
    if "bias" in members:
        weights[members["bias"]] = _Unread(partial(read_plain, members["bias"]))
    return weights
