"""Builds a model around an engine, and lets transformers load the rest of it."""

from __future__ import annotations

import copy
import json
import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import huggingface_hub
import torch
import torch.distributed as dist
import transformers

from .. import _native
from .._errors import CheckpointError, ConfigError, UnsupportedError
from .._native import Checkpoint, Engine
from ._budget import with_slots
from ._forms import ExpertForm
from ._modules import ServedExperts, ServedTable, torch_device

_FAMILIES = ("granitemoe", "mixtral", "qwen3_moe", "qwen4_exp", "qwen4_exp_text")
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
# These would place, compute or pick the weights in some way that the engine does not follow.
_REFUSED_OPTIONS = (
    "device_map",
    "device_mesh",
    "distributed_config",
    "experts_implementation",
    "gguf_file",
    "output_loading_info",
    "quantization_config",
    "subfolder",
    "tp_plan",
    "tp_size",
    "variant",
)
_SERVED = r"layers\.(\d+)\.(?:\w+\.)+(experts|ngram_embedding)"


def load(
    name_or_path: str | os.PathLike[str],
    *,
    slots: int | None = None,
    cache_mib: int | None = None,
    policy: str | None = None,
    device: str | torch.device | None = None,
    engine_config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> transformers.PreTrainedModel:
    """Loads a model from a folder or the Hugging Face Hub, without its tables and routed experts.

    Args:
        slots: Experts kept in memory for each layer. The default is as many as fit `cache_mib`.
        cache_mib: A ceiling on the slots and their staging. Without `slots` and `engine_config`'s
            experts, the default is half of the memory that the dense weights leave free.
        policy: Which expert is evicted: "forecast" or "lru".
        device: Where the model and the slots go. The default is `engine_config`'s, or the CPU.
        engine_config: The `config` of `understage.open`, for every other setting.
        group: Ranks that run the same inputs, each reading its share of the heads and experts.
        options: For `from_pretrained`, such as `dtype` or `revision`.
    """
    for option in _REFUSED_OPTIONS:
        if options.get(option):
            raise ConfigError(f"load does not take {option}; see its device and group arguments")
    hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    folder = _fetch(name_or_path, hub_options)
    config = options.pop("config", None) or folder
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        config, options = transformers.AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, **options
        )
        options.pop("name_or_path", None)
    block = _dequantise_dense_weights(config)

    checkpoint = Checkpoint(folder)
    if checkpoint.notes:
        raise UnsupportedError(f"{name_or_path}: {'; '.join(checkpoint.notes)}")
    forms = {bank.layer: ExpertForm(bank, block) for bank in checkpoint.expert_banks}
    if str(device) == "cuda" and torch.cuda.is_available():
        device = f"cuda:{torch.cuda.current_device()}"
    settings: dict[str, Any] = {"config": engine_config, "device": device, "policy": policy}
    settings.update(slots=slots, cache_mib=cache_mib)
    ranks = 1 if group is None else dist.get_world_size(group)
    engine = _native.open(checkpoint, **with_slots(checkpoint, folder, settings, ranks))
    for warning in engine.info.warnings:
        warnings.warn(f"understage: {warning}", RuntimeWarning, stacklevel=2)

    stock = _model_class(config)
    served = _adapted(stock, lambda model: _replace_modules(model, engine, forms, group))
    model = served.from_pretrained(
        folder, config=config, device_map=torch_device(engine), **options
    )
    model.__class__ = stock
    model._understage_engine = engine
    model.save_pretrained = _refuse_to_save
    return model


def engine_of(model: torch.nn.Module) -> Engine:
    """The engine behind a model from `load`, for its statistics or to close it."""
    engine = getattr(model, "_understage_engine", None)
    if not isinstance(engine, Engine):
        raise TypeError(f"this {type(model).__name__} is not from understage.transformers.load")
    return engine


def _fetch(name_or_path: str | os.PathLike[str], hub_options: dict[str, Any]) -> Path:
    """The model's folder. One that is not supported is refused before its weights are fetched."""
    name = os.fspath(name_or_path)
    if os.path.isfile(name):
        raise UnsupportedError(f"{name} is a file, expected a Hugging Face folder")
    if os.path.isdir(name) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        _check_support(Path(name, "config.json"))
        return Path(name)
    _check_support(Path(huggingface_hub.hf_hub_download(name, "config.json", **hub_options)))
    wanted = {"allow_patterns": ["*.json", "*.safetensors"], "ignore_patterns": "consolidated*"}
    return Path(huggingface_hub.snapshot_download(name, **wanted, **hub_options))


def _check_support(path: Path) -> None:
    try:
        config = json.loads(path.read_bytes())
        family = config.get("model_type")
        parts = (config, config.get("text_config") or {})
        methods = [
            part["quantization_config"].get("quant_method")
            for part in parts
            if part.get("quantization_config")
        ]
    except (OSError, ValueError, AttributeError) as cause:
        raise CheckpointError(f"cannot read {path} as a model's configuration: {cause}") from cause
    if family not in _FAMILIES:
        raise UnsupportedError(
            f"{path}: model_type {family} is not supported, expected one of {', '.join(_FAMILIES)}"
        )
    for method in methods:
        if method != "fp8":
            raise UnsupportedError(
                f"{path}: quant_method {method} is not supported, expected fp8 or no quantisation"
            )


def _dequantise_dense_weights(config: transformers.PreTrainedConfig) -> tuple[int, int]:
    """Keeps transformers' FP8 modules from replacing ours. Returns the size of a scale's block."""
    rows = 128
    columns = 128
    for part in (config.get_text_config(), config):
        if scheme := getattr(part, "quantization_config", None):
            scheme = scheme if isinstance(scheme, dict) else scheme.to_dict()
            part.quantization_config = {**scheme, "dequantize": True, "modules_to_convert": None}
            rows, columns = scheme.get("weight_block_size") or (rows, columns)
    return rows, columns


def _model_class(config: transformers.PreTrainedConfig) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if getattr(named, "config_class", None) is type(config):
            return named
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _adapted(stock: Any, adapt: Callable[[Any], None]) -> Any:
    """A subclass that is adapted while its weights are still on the meta device.

    Unlike a patch, it affects no other model. It has the stock name and module, by which
    transformers finds the checkpoint's conversions.
    """

    def initialise(model: Any, *arguments: Any, **options: Any) -> None:
        stock.__init__(model, *arguments, **options)
        adapt(model)

    return type(stock.__name__, (stock,), {"__init__": initialise, "__module__": stock.__module__})


def _replace_modules(
    model: Any, engine: Engine, forms: dict[int, ExpertForm], group: dist.ProcessGroup | None
) -> None:
    tables = {table.layer: (index, table) for index, table in enumerate(engine.checkpoint.tables)}
    for name, stock in list(model.named_modules()):
        if not (match := re.search(f"{_SERVED}$", name)):
            continue
        layer = int(match[1])
        is_table = match[2] == "ngram_embedding"
        if layer not in (tables if is_table else forms):
            raise CheckpointError(f"the checkpoint has no tensors for {name}")
        if is_table:
            index, table = tables[layer]
            _check_shapes(name, [(table.rows, table.width)], [stock.weight])
            model.set_submodule(name, ServedTable(stock, engine, index, group))
        else:
            form = forms[layer]
            _check_shapes(name, list(form.shapes), [stock.gate_up_proj, stock.down_proj])
            model.set_submodule(name, ServedExperts(stock, engine, layer, form, group))
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*ignored, rf"{_SERVED}\."}


def _check_shapes(name: str, stored: list[tuple[int, ...]], weights: list[torch.Tensor]) -> None:
    expected = [tuple(weight.shape) for weight in weights]
    if stored != expected:
        raise CheckpointError(f"{name} is stored as {stored}, but the model expects {expected}")


def _refuse_to_save(*_arguments: Any, **_options: Any) -> NoReturn:
    raise UnsupportedError("this model holds no tables or experts, so a copy would lack them")
