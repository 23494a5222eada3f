"""The other tests trust reference.py, so it is first held to the models' own vectors."""

import hashlib

import numpy as np
import pytest

import reference
from bundled import vectors
from engram_files import Engram, valid_rows
from qwen_files import PUBLISHED_SCALE


def cases(name):
    return pytest.mark.parametrize("case", vectors(name)["cases"], ids=lambda case: case["name"])


@cases("qwen-ple-hash")
def test_qwen_hash(case):
    derived = reference.qwen_constants(case["config"])
    assert list(derived) == [layer["layer_idx"] for layer in case["layers"]]
    for index, layer in enumerate(case["layers"]):
        multipliers = [int(value) for value in layer["multipliers"]]
        constants = reference.Constants(multipliers, layer["head_sizes"], layer["head_offsets"])
        assert (derived[layer["layer_idx"]] == constants) == (layer["constants"] == "derived")
        for sequence in case["sequences"]:
            rows = reference.qwen_row_ids(case["config"], constants, sequence["tokens"])
            assert rows.tolist() == sequence["rows"][index], sequence["name"]


@cases("engram-hash")
def test_engram_hash(case):
    model = Engram.from_case(case)
    for sequence in case["sequences"]:
        tokens, mask = sequence["tokens"], sequence["mask"]
        rows = np.stack([model.row_ids(layer, tokens, mask) for layer in model.constants], axis=1)
        assert rows.tolist() == sequence["rows"], sequence["name"]


def test_qwen_decoder():
    bits = reference.decode_qwen(np.arange(256, dtype=np.uint8), PUBLISHED_SCALE)
    assert bits[[0x01, 0x39, 0x7E, 0x80, 0xFE]].tolist() == [0x34D1, 0x396B, 0x3DB7, 0x8000, 0xBDB7]
    assert bits[[0x7F, 0xFF]].tolist() == [reference.BF16_NAN] * 2
    assert np.delete(bits, [0x7F, 0xFF]).sum() == 7_890_244


def test_engram_decoder_on_every_pair():
    values = np.arange(256, dtype=np.uint8)
    rows = np.hstack([np.tile(values, (256, 1)), np.tile(values[:, None], 8)])
    digest = hashlib.sha256(reference.decode_engram(rows).tobytes()).hexdigest()
    assert digest == vectors("engram-decode")["table"]["sha256_ieee"]


def test_engram_decoder_on_rows_of_mixed_scales():
    for row in vectors("engram-decode")["rows"]:
        stored = np.frombuffer(bytes.fromhex(row["row264"]), np.uint8)
        assert reference.decode_engram(stored).tobytes().hex() == row["bf16"]


def test_random_engram_rows_are_finite():
    bits = reference.decode_engram(valid_rows(np.random.default_rng(0), 4096))
    assert (bits & 0x7FFF).max() < 0x7F80


def test_lru_evicts_the_oldest_then_the_lowest_id():
    # Expert 4 evicts 1, which on its return evicts 2.
    routing = np.array([[[2, 1]], [[3, 4]], [[2, 3]], [[1, 4]], [[3, 4]]])
    assert reference.lru_misses(routing, slots=3) == [5]
