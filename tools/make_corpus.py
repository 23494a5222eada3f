#!/usr/bin/env python3
"""Turns folders of text into token ids, with which `understage gather` fills a disk cache."""

from __future__ import annotations

import argparse
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

SUFFIXES = {".md", ".pod", ".py", ".rst", ".txt"}


def tokens_of(folder: Path, tokenizer: Any, limit: int) -> Iterator[list[int]]:
    """The tokens of its files, in a fixed random order, with their indentation folded."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix in SUFFIXES and path.is_file())
    random.Random(0).shuffle(paths)
    for path in paths:
        text = re.sub(r"\n[ \t]+", "\n ", path.read_text(errors="replace"))
        tokens = tokenizer.encode(text, verbose=False)[:limit]
        limit -= len(tokens)
        yield tokens
        if limit == 0:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=4_000_000, help="the most from each folder")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a model's name")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    with arguments.out.open("x") as out:
        for folder in arguments.folders:
            count = 0
            for tokens in tokens_of(folder, tokenizer, arguments.tokens):
                out.writelines(f"{token}\n" for token in tokens)
                count += len(tokens)
            print(f"{folder}: {count:,} tokens")


if __name__ == "__main__":
    main()
