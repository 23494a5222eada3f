"""transformers' own OpenAI-style server, with a model from `load` in the same process."""

from __future__ import annotations

import gc
import importlib
import signal
import sys
from importlib.util import find_spec
from typing import Any

from .._errors import Error, UnsupportedError

# What transformers' server imports.
_PACKAGES = ("fastapi", "openai", "pydantic", "typer", "uvicorn")
if missing := [name for name in _PACKAGES if find_spec(name) is None]:
    raise UnsupportedError(f"serve needs {', '.join(missing)}; install the extra `transformers`")

from transformers.cli.serve import Serve  # noqa: E402
from transformers.cli.serving import utils  # noqa: E402

from ._files import check  # noqa: E402
from ._load import engine_of, load, log_totals  # noqa: E402
from ._runner import Runner  # noqa: E402

# Tokenising takes about 200 bytes of memory for each character.
_PIECE_CHARACTERS = 1 << 15


def serve(name: str, options: dict[str, Any], host: str, port: int, parallel: int) -> None:
    repository, revision, _ = utils.parse_model_id(name)
    check(repository, {"revision": revision})

    class Server(Serve):
        def run(self) -> None:
            # These come before the model, so that the memory figure allows for them.
            for part in ("chat_completion", "response", "server"):
                importlib.import_module(f"transformers.cli.serving.{part}")
            processor = self.loader.load_processor(name)
            self.loader.load_processor = lambda _name: processor
            model = load(repository, **options, revision=revision)
            runner = Runner(model, processor, parallel)
            tokenizer = getattr(processor, "tokenizer", processor)
            if limit := self.generation_state.context_length(model.config):
                _refuse_long_texts(tokenizer, limit)
            # The first computation loads much of torch, which a client should not wait for.
            prompt = tokenizer("Hello", return_tensors="pt").input_ids.to(model.device)
            model.generate(prompt, attention_mask=prompt.new_ones(prompt.shape), max_new_tokens=2)
            try:
                super().run(engine_connection=(runner, runner.results, 0))
            except RuntimeError as error:
                # This is how the server says that the engine has failed for good.
                raise Error(str(error)) from error
            finally:
                log_totals(engine_of(model))
                # This writes what the disk cache has waiting.
                engine_of(model).close()
                # Triton reports leaks if the server's objects are still frozen at the exit.
                gc.unfreeze()

    # The server raises the signal again when it has stopped, which would end the process at once.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    Server(name, host=host, port=port)


def _refuse_long_texts(tokenizer: Any, limit: int) -> None:
    """The server tokenises a whole prompt before it looks at its length. This counts in pieces."""
    encode = tokenizer._encode_plus

    def encode_within_limit(text: Any, *arguments: Any, **options: Any) -> Any:
        for each in [text] if isinstance(text, str) else text:
            if not isinstance(each, str) or len(each) <= _PIECE_CHARACTERS:
                continue
            tokens = 0
            for start in range(0, len(each), _PIECE_CHARACTERS):
                piece = each[start : start + _PIECE_CHARACTERS]
                tokens += len(tokenizer.backend_tokenizer.encode(piece, add_special_tokens=False))
                # A cut may add a few tokens, so a text near the limit is left to the server.
                if tokens > limit + limit // 64:
                    raise ValueError(f"the prompt has over {limit} tokens, the model's context")
        return encode(text, *arguments, **options)

    tokenizer._encode_plus = encode_within_limit
