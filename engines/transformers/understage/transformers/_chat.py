"""A chat in the terminal. Standard output gets only the answers, so that it can be piped."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

import transformers

from .._errors import CheckpointError, UnsupportedError
from ._files import check
from ._load import load

_DECODING = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


def chat(name: str, options: dict[str, Any], system: str | None, max_tokens: int) -> None:
    check(name, {})
    # The tokenizer comes first, so that the memory figure allows for it.
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except ValueError as cause:
        raise CheckpointError(f"cannot load the tokenizer of {name}: {cause}") from cause
    if not tokenizer.chat_template:
        raise UnsupportedError(f"{name} has no chat template; use a model that is tuned for chat")
    conversation = _Conversation(load(name, **options), tokenizer, system, max_tokens)
    for line in _lines():
        try:
            conversation.answer(line)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print("\n[stopped, and left out of the conversation]", file=sys.stderr)


def _lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        if is_terminal:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


class _Conversation:
    def __init__(self, model: Any, tokenizer: Any, system: str | None, max_tokens: int) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._messages = [{"role": "system", "content": system}] if system else []
        self._last: Any = None

    def answer(self, text: str) -> None:
        """Prints the answer as it comes."""
        messages = [*self._messages, {"role": "user", "content": text}]
        inputs = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        ).to(self._model.device)
        prompt = inputs["input_ids"][0]
        output = self._model.generate(
            **inputs,
            **self._take_cache(prompt),
            max_new_tokens=self._max_tokens,
            streamer=transformers.TextStreamer(self._tokenizer, skip_prompt=True, **_DECODING),
            return_dict_in_generate=True,
        )
        answer = self._tokenizer.decode(output.sequences[0, len(prompt) :], **_DECODING)
        self._messages = [*messages, {"role": "assistant", "content": answer}]
        self._last = output

    def _take_cache(self, prompt: torch.Tensor) -> dict[str, Any]:
        """The last turn's, if the prompt goes on from it. A prefill reads most experts again."""
        last, self._last = self._last, None
        if last is None or last.cache is None:
            return {}
        # The last token was never fed to the model.
        seen = last.sequences[0, :-1]
        goes_on = len(prompt) > len(seen) and torch.equal(prompt[: len(seen)], seen)
        return {"cache": last.cache} if goes_on else {}
