"""transformers' own OpenAI-style server, with a model from `load` in the same process."""

from __future__ import annotations

import queue
import threading
from importlib.util import find_spec
from typing import Any

from .._errors import UnsupportedError

# What transformers' server imports.
_PACKAGES = ("fastapi", "openai", "pydantic", "typer", "uvicorn")
if missing := [name for name in _PACKAGES if find_spec(name) is None]:
    raise UnsupportedError(f"serve needs {', '.join(missing)}; install the extra `transformers`")

from transformers.cli.serve import Serve  # noqa: E402
from transformers.cli.serving import utils  # noqa: E402

from ._files import check  # noqa: E402
from ._load import load  # noqa: E402


class _Runner(utils.GenerateRunner):
    """It stands in for the queues to the process in which transformers would keep the model."""

    def __init__(self, model: Any, processor: Any, threads: int) -> None:
        self.results: queue.Queue[Any] = queue.Queue()
        super().__init__(model, processor, lambda *results: self.results.put(results))
        for _ in range(threads - 1):
            threading.Thread(target=self._process_requests, name="generate", daemon=True).start()

    def put(self, request: tuple[Any, ...]) -> None:
        getattr(self, request[0])(*request[1:])


def serve(name: str, options: dict[str, Any], port: int, parallel: int) -> None:
    repository, revision, _ = utils.parse_model_id(name)
    check(repository, {"revision": revision})

    class Server(Serve):
        def run(self) -> None:
            processor = self.loader.load_processor(name)
            self.loader.load_processor = lambda _name: processor
            runner = _Runner(load(repository, **options, revision=revision), processor, parallel)
            super().run(engine_connection=(runner, runner.results, 0))

    Server(name, host="127.0.0.1", port=port)
