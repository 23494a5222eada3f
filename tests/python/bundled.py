"""The vectors, text and routing that ship with the repository."""

import gzip
import json
from functools import cache
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
GRANITE_TRACE = ROOT / "assets/granite-1b-mixed.jsonl.gz"
PROSE = ROOT / "assets/prose.txt.gz"


@cache
def vectors(name):
    return json.loads((ROOT / "tests/vectors" / f"{name}.json").read_text())


def case(name, case_name):
    return next(each for each in vectors(name)["cases"] if each["name"] == case_name)


def prose(count, vocab_size=None):
    """Real text, which repeats its n-grams, folded into a small vocabulary if one is given."""
    tokens = np.array(gzip.decompress(PROSE.read_bytes()).split()[:count]).astype(np.int64)
    return tokens % vocab_size if vocab_size else tokens


def granite_routing(steps=None):
    """[step, layer, k]"""
    lines = gzip.decompress(GRANITE_TRACE.read_bytes()).splitlines()[1:]
    return np.array([json.loads(line) for line in lines[:steps]])
