"""Serves a GGUF model's experts and tables from SSD to llama-cpp-python.

understage.llama_cpp.enable(memory="8GiB")
model = llama_cpp.Llama("model.gguf")
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import inspect
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Callable

from ._errors import ConfigError, UnsupportedError
from ._native import _config_to_toml
from ._records import Stats

__all__ = ["enable", "stats"]

_PLUGIN = Path(__file__).with_name("_bin") / "libunderstage_ggml.so"
# The values of `ggml_type` that a context's cache may have, other than F16.
_CACHE_TYPES = {0: "f32", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 20: "iq4_nl"}


def enable(
    memory: int | str | None = None,
    *,
    always: bool = False,
    mirror: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    prefer_resident: str | float | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
) -> None:
    """Serves the models that are loaded from now on. A later call replaces the settings.

    `memory` is for the whole process. Left out, it is what is free. `always` serves even a model
    that fits. `mirror` is a copy of the model on another drive, or a list of such paths. With
    `prefer_resident` ("light", "strong" or a number), generation favours the experts in memory,
    which changes the answers. `config` is a configuration file, or a mapping with its keys.
    """
    path, text = b"", ""
    if isinstance(config, Mapping):
        text = _config_to_toml(config)
    elif config is not None:
        path = os.fsencode(config)
    given = [b"" if each is None else str(each).encode() for each in (memory, prefer_resident)]
    settings = [*given, path, text.encode()]
    paths = [mirror] if isinstance(mirror, (str, bytes, os.PathLike)) else mirror or []
    mirrors = [os.fsencode(path) for path in paths]
    if any(b"\0" in setting for setting in settings + mirrors):
        raise ConfigError("a setting has a null character")
    array = (ctypes.c_char_p * len(mirrors))(*mirrors)
    count = ctypes.c_size_t(len(mirrors))
    if not _plugin().understage_ggml_configure(*settings, array, count, ctypes.c_bool(always)):
        raise ConfigError(_report()["refusal"])
    _install()


def stats() -> Stats:
    """The totals of all the models that have been served."""
    return Stats(**_report()["stats"])


@functools.cache
def _plugin() -> ctypes.CDLL:
    if not _PLUGIN.is_file():
        raise UnsupportedError(f"this package was built without {_PLUGIN}; build it with pip")
    plugin = ctypes.CDLL(str(_PLUGIN))
    plugin.understage_ggml_configure.restype = ctypes.c_bool
    return plugin


def _report() -> dict[str, Any]:
    texts: list[bytes] = []
    _plugin().understage_ggml_report(ctypes.CFUNCTYPE(None, ctypes.c_char_p)(texts.append))
    return dict(json.loads(texts[0]))


@functools.cache
def _install() -> None:
    """Puts the plug-in's functions in the place of llama.cpp's, as the launcher does."""
    package: Any = importlib.import_module("llama_cpp")
    api = package.llama_cpp
    for name in (
        "llama_model_load_from_file",
        "llama_model_load_from_splits",
        "llama_init_from_model",
    ):
        hook = _plugin()[name]
        hook.argtypes, hook.restype = getattr(api, name).argtypes, getattr(api, name).restype
        call = functools.partial(_call, hook)
        if name == "llama_model_load_from_file":
            call = functools.partial(_load_model, api, call)
        setattr(api, name, call)
        setattr(package, name, call)
    package.Llama.__init__ = _with_expectations(package.Llama.__init__)


def _call(hook: Callable[..., object], *arguments: object) -> object:
    result = hook(*arguments)
    refusal = None if result else _report()["refusal"]
    if refusal:
        raise ConfigError(refusal)
    return result


def _load_model(api: Any, load: Callable[..., object], path: bytes, given: Any) -> object:
    parameters = type(given).from_buffer_copy(given)
    if _plugin().understage_ggml_plan(path):
        # The fields differ between versions.
        if hasattr(given, "lazy_mode"):
            # A lazy table is never offered to a plug-in.
            parameters.lazy_mode = api.LLAMA_LAZY_MODE_OFF
        if hasattr(given, "load_mode"):
            locking = (api.LLAMA_LOAD_MODE_MLOCK, api.LLAMA_LOAD_MODE_MMAP_MLOCK)
            if given.load_mode in locking:
                parameters.load_mode = api.LLAMA_LOAD_MODE_MMAP
        else:
            parameters.use_mlock = False
        if any(
            getattr(given, n, 0) != getattr(parameters, n, 0) for n in ("load_mode", "use_mlock")
        ):
            sys.stderr.write(
                "understage: use_mlock is set aside, because it would read every expert\n"
            )
    return load(path, parameters)


def _with_expectations(construct: Callable[..., None]) -> Callable[..., None]:
    """Wraps `Llama.__init__`, which knows the context before the model is loaded."""
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def wrapper(*arguments: Any, **keywords: Any) -> None:
        bound = signature.bind(*arguments, **keywords)
        is_batch_open = not {"n_batch", "n_ubatch"} & bound.arguments.keys()
        bound.apply_defaults()
        given = bound.arguments
        flags = {
            "-c": given["n_ctx"],
            "-ub": given["n_ubatch"],
            "-ngl": given["n_gpu_layers"],
            "-fa": "on" if given["flash_attn"] else "off",
            "-ctk": _CACHE_TYPES.get(given["type_k"], "f16"),
            "-ctv": _CACHE_TYPES.get(given["type_v"], "f16"),
        }
        _plugin().understage_ggml_expect(" ".join(f"{k} {v}" for k, v in flags.items()).encode())
        try:
            # With all the logits, or embeddings, a larger batch would take far more memory.
            if is_batch_open and not given["logits_all"] and not given["embedding"]:
                tokens = _plugin().understage_ggml_plan(os.fsencode(given["model_path"]))
                given["n_batch"] = given["n_ubatch"] = max(tokens, given["n_ubatch"])
            construct(*bound.args, **bound.kwargs)
        finally:
            _plugin().understage_ggml_expect(b"")

    return wrapper
