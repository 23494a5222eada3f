"""Serves a GGUF model's experts and tables from SSD to llama-cpp-python.

understage.llama_cpp.enable(memory="8GiB")
model = llama_cpp.Llama("model.gguf")
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Callable

from ._errors import ConfigError, UnsupportedError
from ._native import _config_to_toml
from ._records import Stats

__all__ = ["enable", "stats"]

_PLUGIN = Path(__file__).with_name("_bin") / "libunderstage_ggml.so"


def enable(
    memory: int | str | None = None,
    *,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
) -> None:
    """Serves the models that are loaded from now on. A later call replaces the settings.

    `memory` is for the whole process. Left out, it is what is free. `config` is a configuration
    file, or a mapping with its keys.
    """
    path, text = b"", ""
    if isinstance(config, Mapping):
        text = _config_to_toml(config)
    elif config is not None:
        path = os.fsencode(config)
    settings = [b"" if memory is None else str(memory).encode(), path, text.encode()]
    if any(b"\0" in setting for setting in settings):
        raise ConfigError("a setting has a null character")
    if not _plugin().understage_ggml_configure(*settings):
        raise ConfigError(_report()["refusal"])
    _register()


def stats() -> Stats:
    """The totals of all the models that have been served."""
    return Stats(**_report()["stats"])


@functools.cache
def _plugin() -> ctypes.CDLL:
    if not _PLUGIN.is_file():
        raise UnsupportedError(f"this package was built without {_PLUGIN}; build it with pip")
    plugin = ctypes.CDLL(str(_PLUGIN))
    plugin.understage_ggml_configure.restype = ctypes.c_bool
    plugin.understage_ggml_report.restype = None
    return plugin


def _report() -> dict[str, Any]:
    texts: list[bytes] = []
    _plugin().understage_ggml_report(ctypes.CFUNCTYPE(None, ctypes.c_char_p)(texts.append))
    return dict(json.loads(texts[0]))


@functools.cache
def _register() -> None:
    api: Any = importlib.import_module("llama_cpp.llama_cpp")
    _plugin().understage_ggml_use_library(ctypes.c_void_p(api._lib._handle))
    load_backend = api._lib["ggml_backend_load"]
    load_backend.restype = ctypes.c_void_p
    if not load_backend(os.fsencode(_PLUGIN)):
        raise UnsupportedError(_report()["refusal"] or f"ggml could not load {_PLUGIN}")
    # `Llama` has no argument for the lazy mode, so the call that it makes is wrapped.
    load = functools.partial(_load_model, api, api.llama_model_load_from_file)
    api.llama_model_load_from_file = load
    importlib.import_module("llama_cpp").llama_model_load_from_file = load  # type: ignore[attr-defined]


def _load_model(api: Any, load: Callable[[bytes, Any], object], path: bytes, given: Any) -> object:
    parameters = type(given).from_buffer_copy(given)
    # A lazy table is never offered to a plug-in.
    parameters.lazy_mode = api.LLAMA_LAZY_MODE_OFF
    is_mapped = parameters.load_mode in (api.LLAMA_LOAD_MODE_AUTO, api.LLAMA_LOAD_MODE_MMAP)
    if (parameters.check_tensors or not is_mapped) and not parameters.vocab_only:
        raise ConfigError(
            "use_mmap=False, use_mlock=True, lora_path and check_tensors each read every expert "
            "into memory, which defeats Understage; leave them out"
        )
    return load(path, parameters)
