"""transformers' own OpenAI-style server, with a model from `load`.

That server keeps the model in a second process. The loader is pickled and sent there.
"""

from __future__ import annotations

import os
import threading
from functools import partial
from importlib.util import find_spec
from typing import Any

from .._errors import Error, UnsupportedError
from .._native import _Config, _private_bytes

# What transformers' server imports.
_PACKAGES = ("fastapi", "openai", "pydantic", "typer", "uvicorn")
if missing := [name for name in _PACKAGES if find_spec(name) is None]:
    raise UnsupportedError(f"serve needs {', '.join(missing)}; install the extra `transformers`")

from transformers.cli.serve import Serve  # noqa: E402
from transformers.cli.serving import model_manager, utils  # noqa: E402

from ._files import check  # noqa: E402
from ._load import load  # noqa: E402


class _Runner(utils.GenerateRunner):
    """transformers' runner has one thread, so a request would wait for all those before it."""

    def __init__(self, threads: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        for _ in range(threads - 1):
            threading.Thread(target=self._process_requests, name="generate", daemon=True).start()


class _Loader(model_manager.ModelLoader):
    def __init__(self, options: dict[str, Any], parallel: int) -> None:
        super().__init__(device=options["device"] or "cpu")
        self._options = options
        self._parallel = parallel

    def _load_model(self, model_id: str, **_progress: Any) -> Any:
        """It runs in the model's process."""
        model_manager.GenerateRunner = partial(_Runner, self._parallel)
        name, revision, _ = utils.parse_model_id(model_id)
        # The two processes share their libraries, so only the other's own pages count.
        for_http = _private_bytes(os.getppid())
        return load(name, **self._options, revision=revision, _held_elsewhere=for_http)


class _Server(Serve):
    def __init__(self, name: str, loader: _Loader, port: int) -> None:
        self._own_loader = loader
        super().__init__(name, host="127.0.0.1", port=port)

    def run(self, *arguments: Any) -> None:
        self.loader = self._own_loader
        super().run(*arguments)


def serve(name: str, options: dict[str, Any], port: int, parallel: int) -> None:
    _Config(memory=options["memory"])
    repository, revision, _ = utils.parse_model_id(name)
    check(repository, {"revision": revision})
    try:
        _Server(name, _Loader(options, parallel), port)
    except RuntimeError as error:
        # This is how the server passes on what the model's process raised.
        raise Error(str(error)) from error
