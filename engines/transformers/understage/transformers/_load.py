"""Lets transformers load a model without its tables and experts, and gives it an engine."""

from __future__ import annotations

import copy
import logging
import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import torch
import torch.distributed as dist

import transformers
from transformers.utils.logging import tqdm

from .. import _native
from .._adapters.hosts import Host
from .._adapters.reports import describe_tables
from .._errors import CapacityError, ConfigError, StoppedError, UnsupportedError
from .._native import Checkpoint, Engine, _Config, _describe_totals
from ._experts import serve_experts
from ._files import HUB_OPTIONS, check, fetch
from ._memory import divide, follow_passes, guard_requests
from ._prefer import apply_preference, find_routers
from ._skeleton import Skeleton, load_skeleton
from ._tables import serve_table, torch_device

_LOG = logging.getLogger("understage")
# The experts' arithmetic follows transformers' own, which another version may do in another order.
_HOST = Host("transformers", "5.27", {}, user="understage.transformers")
# These would place, compute or pick the weights in some way that the engine does not follow.
_REFUSED_OPTIONS = (
    "device_map",
    "device_mesh",
    "distributed_config",
    "experts_implementation",
    "gguf_file",
    "kernel_config",
    "output_loading_info",
    "quantization_config",
    "subfolder",
    "tp_plan",
    "tp_size",
    "use_kernels",
    "variant",
)


def load(
    name_or_path: str | os.PathLike[str],
    *,
    memory: int | str | None = None,
    mirror: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    prefer_resident: str | float | None = None,
    slots: int | None = None,
    cache_mib: int | None = None,
    policy: str | None = None,
    device: str | torch.device | None = None,
    engine_config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    group: dist.ProcessGroup | None = None,
    bit_equal: bool = True,
    **options: Any,
) -> transformers.PreTrainedModel:
    """Loads a model from a folder or the Hugging Face Hub, without its tables and routed experts.

    Args:
        memory: For the whole process, in bytes or such as "8GiB". The default is what is free.
        mirror: A copy of the model on another drive, or a list of them, to share the reads.
        prefer_resident: "light", "strong" or a number. In generation, an expert in memory then
            replaces a nearly equal one that is not, which changes the answers.
        slots: Experts kept in memory for each layer, instead of as many as fit.
        cache_mib: MiB for the slots and their staging. Beside `slots`, it is a ceiling.
        policy: Which expert is evicted: "forecast" or "lru".
        device: Where the model and the slots go. The default is `engine_config`'s, or the CPU.
        engine_config: The `config` of `understage.open`, for every other setting.
        group: Ranks that run the same inputs, each reading its share of the heads and experts.
        bit_equal: Whether experts that are stored transposed are copied into the model's layout.
            Without that they are faster, and their products may round differently.
        options: For `from_pretrained`, such as `dtype` or `revision`.
    """
    _HOST.check_version()
    for option in _REFUSED_OPTIONS:
        if options.pop(option, None):
            raise ConfigError(f"load does not take {option}; see its device and group arguments")
    max_memory = options.pop("max_memory", None)
    figure = _figure(memory, max_memory)
    hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
    scheme = check(name_or_path, hub_options)
    folder = fetch(name_or_path, hub_options)
    config, options = _unquantised_config(options.pop("config", None) or folder, options)
    checkpoint = Checkpoint(folder)

    if str(device) == "cuda" and torch.cuda.is_available():
        device = f"cuda:{torch.cuda.current_device()}"
    given = _Config(
        config=engine_config,
        memory=figure,
        mirror=mirror,
        prefer_resident=prefer_resident,
        device=None if device is None else str(device),
        policy=policy,
        slots=slots,
        cache_mib=cache_mib,
    )
    place = torch_device(given.device)
    if max_memory and place.type != "cpu":
        raise ConfigError(f"load does not take max_memory on {place}; give memory")
    ranks = 1 if group is None else dist.get_world_size(group)
    if ranks > 1:
        given.refuse(["prefer_resident"], "each rank has other experts in memory")
    own_experts = -(-max((bank.experts for bank in checkpoint.expert_banks), default=1) // ranks)

    def choose(skeleton: Skeleton) -> tuple[_Config, str]:
        """It is called before the dense weights are loaded, to refuse early, and again after."""

        def divided(takes_arrays: bool) -> tuple[_Config, str]:
            adapted = given.adapted(
                takes_arrays=takes_arrays,
                max_slots=own_experts,
                wants_all_cores=place.type == "cpu",
            )
            return divide(checkpoint, adapted, skeleton, place)

        chosen = divided(_needs_arrays(skeleton))
        if _holds_all(checkpoint, chosen[0], own_experts):
            # There is no miss to make cheap, and arrays are quicker to compute on.
            with suppress(CapacityError, ConfigError):
                packed = divided(takes_arrays=True)
                return packed if _holds_all(checkpoint, packed[0], own_experts) else chosen
        return chosen

    # A kernel from the Hub would replace a whole layer, and look for the experts' weights.
    options.update(config=config, device_map=place, use_kernels=False)
    skeleton = load_skeleton(
        _model_class(config), folder, checkpoint, scheme, bit_equal, choose, **options
    )
    routers = find_routers(skeleton.model, skeleton.banks) if given.preference_notice else []
    settings, division = choose(skeleton)
    engine = _open(checkpoint, settings)
    model = skeleton.model
    serve_experts(model, skeleton.banks, engine, group)
    apply_preference(routers, skeleton.banks, engine)
    for index, name in enumerate(skeleton.tables):
        serve_table(model.get_submodule(name), engine, index, group)
    model._understage_engine = engine
    # The dense weights may be mapped from the same files, so a pass with no miss must check too.
    check_files = torch.compiler.disable(lambda *_: engine._check_files())
    last_served = skeleton.banks[-1].name if skeleton.banks else skeleton.tables[-1]
    model.get_submodule(last_served).register_forward_pre_hook(check_files)
    guard_requests(skeleton, engine)
    follow_passes(model, engine, os.fspath(name_or_path))
    model.save_pretrained = _refuse_to_save
    model.set_experts_implementation = _refuse_to_switch
    _log_choice(name_or_path, engine, division)
    if routers:
        _LOG.warning("%s", given.preference_notice)
    weakref.finalize(model, log_totals, engine)
    return model


def engine_of(model: torch.nn.Module) -> Engine:
    """The engine behind a model from `load`, for its statistics or to close it."""
    engine = getattr(model, "_understage_engine", None)
    if not isinstance(engine, Engine):
        raise TypeError(f"this {type(model).__name__} is not from understage.transformers.load")
    return engine


def _figure(memory: int | str | None, max_memory: Mapping[Any, Any] | None) -> int | None:
    """The smaller of `memory` and transformers' own `max_memory`."""
    limits = {key: size for key, size in (max_memory or {}).items() if key != "disk"}
    if limits.keys() - {"cpu"}:
        raise ConfigError(f'max_memory is for {list(limits)}, expected only "cpu"; give memory')
    sizes = [_Config(memory=size).memory for size in (memory, limits.get("cpu"))]
    return min((size for size in sizes if size is not None), default=None)


def _unquantised_config(source: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """We decode every quantised weight, so transformers builds the plain model.

    Returns the options that were not for the config, too.
    """
    if isinstance(source, transformers.PreTrainedConfig):
        config = copy.deepcopy(source)
    else:
        # The config would take "auto" for the name of a type.
        types: dict[str, Any] = {
            key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options
        }
        config, options = transformers.AutoConfig.from_pretrained(
            source, return_unused_kwargs=True, **options
        )
        options.update(types)
        options.pop("name_or_path", None)
    for part in (config.get_text_config(), config):
        vars(part).pop("quantization_config", None)
    return config, options


def _model_class(config: transformers.PreTrainedConfig) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if getattr(named, "config_class", None) is type(config):
            return named
    for classes in (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    ):
        if type(config) in classes:
            return classes[type(config)]
    raise UnsupportedError(f"transformers has no class of {config.model_type} that generates text")


def _holds_all(checkpoint: Checkpoint, config: _Config, own_experts: int) -> bool:
    pools = _native.plan(checkpoint, config=config).slot_pools
    return all(pool.slots - pool.spare_slots >= own_experts * len(pool.layers) for pool in pools)


def _needs_arrays(skeleton: Skeleton) -> bool:
    """Whether the slots must be packed, though a miss then costs a copy.

    Stock multiplies by gate and up as one matrix, and two products may round differently. The
    rounding of an f32 product depends on the matrix's alignment, too.
    """
    return any(
        claim.first.is_plain
        and (
            len(claim.first.forms) > 1
            or skeleton.has_odd_offsets
            or claim.first.is_stored_as(torch.float32)
        )
        for claim in skeleton.banks
    )


def _open(checkpoint: Checkpoint, config: _Config) -> Engine:
    """Opens an engine, and shows each of its warnings once to a user who has not set up logging."""
    # `logging` prints a warning itself only if it finds no handler at all.
    handler = logging.NullHandler()
    _LOG.addHandler(handler)
    try:
        with ExitStack() as bars:
            engine = _native.open(checkpoint, config=config, progress=_progress(bars))
    finally:
        _LOG.removeHandler(handler)
    for warning in (*checkpoint.notes, *engine.info.warnings):
        warnings.warn(f"understage: {warning}", RuntimeWarning, stacklevel=3)
    served = {layer for pool in engine.info.slot_pools for layer in pool.layers}
    for bank in checkpoint.expert_banks:
        if bank.layer not in served:
            raise ConfigError(f"experts.layers leaves out layer {bank.layer}, expected every layer")
    return engine


def _progress(bars: ExitStack) -> Callable[[int, int], None]:
    """On a terminal, it shows how far mirrors have been compared, and then tables read."""
    bar: Any = None
    shown = 0

    def report(done: int, total: int) -> None:
        nonlocal bar, shown
        if bar is None or done < shown:
            options = {"unit": "B", "unit_scale": True, "leave": False, "disable": None}
            bar, shown = bars.enter_context(tqdm(desc="Reading", total=total, **options)), 0
        bar.update(done - shown)
        shown = done

    return report


def _log_choice(name: object, engine: Engine, division: str) -> None:
    parts = []
    if engine.checkpoint.expert_banks:
        parts.append(engine._describe_share())
    if engine.checkpoint.tables:
        parts.append(f"it has {describe_tables(engine)}")
    _LOG.info("serving %s: %s; %s", name, ", and ".join(parts), division)


def log_totals(engine: Engine) -> None:
    with suppress(StoppedError):
        _LOG.info("%s", "; ".join(filter(None, [_describe_totals([engine]), engine._verdict()])))


def _refuse_to_save(*_arguments: Any, **_options: Any) -> NoReturn:
    raise UnsupportedError("this model holds no tables or experts, so a copy would lack them")


def _refuse_to_switch(*_arguments: Any, **_options: Any) -> NoReturn:
    raise UnsupportedError("this model holds no experts, so no other implementation can run them")
