"""What config.json says of a model's quantisation."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import UnsupportedError

_METHODS = ("fp8", "mxfp8", "mxfp4", "modelopt", "compressed-tensors")
_MODELOPT_ALGORITHMS = ("FP8", "MXFP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")
_USUAL_FP8_BLOCK = (128, 128)


@dataclass(frozen=True)
class Scheme:
    """The tensors' types say the rest."""

    blocks: tuple[tuple[int, int], ...] = ()
    """The rows and columns that may share a scale."""
    int8_holds_fp4: bool = False
    """DeepSeek stores pairs of FP4 codes as I8."""


def read_scheme(config: dict[str, Any], path: Path) -> Scheme:
    """Refuses a quantisation whose weights are anything but codes times scales."""
    stated = config.get("quantization_config") or (config.get("text_config") or {}).get(
        "quantization_config"
    )
    if not stated:
        return Scheme()
    # ModelOpt's older files name only their algorithm.
    method = stated.get("quant_method", "modelopt" if "quant_algo" in stated else None)
    _require(path, "quant_method", method, _METHODS)
    if method == "modelopt":
        _require(path, "quant_algo", stated.get("quant_algo") or "NVFP4", _MODELOPT_ALGORITHMS)
    if method == "compressed-tensors":
        return Scheme(_compressed_blocks(stated, path))
    if method == "fp8":
        rows, columns = stated.get("weight_block_size") or _USUAL_FP8_BLOCK
        return Scheme(((rows, columns),), int8_holds_fp4=True)
    return Scheme()


def _compressed_blocks(stated: dict[str, Any], path: Path) -> tuple[tuple[int, int], ...]:
    if stated.get("transform_config"):
        raise UnsupportedError(f"{path}: a transform_config is not supported, expected none")
    sparsity = stated.get("sparsity_config") or {}
    _require(path, "sparsity_config's format", sparsity.get("format", "dense"), ("dense",))
    blocks = []
    for group in (stated.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        _require(path, "symmetric", weights.get("symmetric", True), (True,))
        _require(path, "num_bits", weights.get("num_bits", 8), (4, 8))
        if weights.get("block_structure"):
            rows, columns = weights["block_structure"]
            blocks.append((rows, columns))
        elif (weights.get("group_size") or 0) > 0:
            blocks.append((1, weights["group_size"]))
    return tuple(blocks)


def _require(path: Path, key: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        expected = " or ".join(map(str, supported))
        raise UnsupportedError(f"{path}: {key} {value} is not supported, expected {expected}")
