"""`gather` on Engram tables written by the gguf package."""

import os
import re

import numpy as np
import pytest

import bundled
import gguf_files
from cli import assert_same
from engram_files import Engram, tensor_name

VOCAB_SIZE = 600
TOKENS = bundled.prose(300, VOCAB_SIZE)
MASK = np.random.default_rng(0).random(len(TOKENS)) > 0.15
# Changes to a row: byte offset to value. Scale 2 covers codes 64 to 95.
FAULTS = {
    "nan code": {70: 0x7F},
    "negative nan code in the last column": {255: 0xFF},
    "nan scale": {258: 255},
    "overflow": {258: 247, 70: 120},
}


@pytest.fixture(scope="module")
def model():
    return Engram.random()


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    return model.save(tmp_path_factory.mktemp("engram") / "model.gguf")


def damaged(fault):
    """A model with one bad row, which only a late chunk of TOKENS reads, and that row's id."""
    model = Engram.random()
    ids = model.row_ids(14, TOKENS)
    row = int(np.setdiff1d(ids[-1], ids[:200])[-1])
    model.tables[14][row, list(FAULTS[fault])] = list(FAULTS[fault].values())
    return model, row


def assert_names_row(message, row):
    assert re.search(rf"\brow {row}\b", message), message
    assert tensor_name(14) in message


@pytest.mark.parametrize("dtype", ["bf16", "f32", "raw"])
def test_each_decoder_and_dtype(cli, model, path, decoder, dtype):
    rows, report = cli.gather(path, TOKENS, MASK, dtype, decoder=decoder)
    assert report["engine"]["decoder"] == decoder
    assert_same(rows, model.expected(TOKENS, MASK, dtype))


@pytest.mark.parametrize("dtype", ["bf16", "f32", "raw"])
def test_each_dtype_on_cuda(cuda_cli, model, path, dtype):
    rows, _ = cuda_cli.gather(path, TOKENS, MASK, dtype, chunk=64)
    assert_same(rows, model.expected(TOKENS, MASK, dtype))


@pytest.mark.parametrize("chunk", [1, 2, 7])
def test_masks_reach_across_chunks(cli, model, path, chunk):
    rows, _ = cli.gather(path, TOKENS, MASK, chunk=chunk)
    assert_same(rows, model.expected(TOKENS, MASK))


def test_masked_positions_are_zero_and_read_nothing(cli, path):
    rows, report = cli.gather(path, [5, 6, 7], mask=[0, 0, 0])
    assert_same(rows, np.zeros((3, 2, 24, 256), np.uint16))
    assert (report["reads"], report["bytes_read"]) == (0, 0)


def test_last_row_of_a_file_that_ends_short_of_a_sector(cli, model, tmp_path, reader):
    path = model.save(tmp_path / "model.gguf")
    tensor = gguf_files.read_tensors(path)[tensor_name(14)]
    os.truncate(path, tensor.data_offset + tensor.n_bytes)
    assert path.stat().st_size % 512 != 0

    candidates = np.random.default_rng(0).integers(0, VOCAB_SIZE, 50_000)
    last_row = len(model.tables[14]) - 1
    position = np.flatnonzero(model.row_ids(14, candidates)[:, -1] == last_row)[-1]
    tokens = candidates[position - 3 : position + 1]
    rows, _ = cli.gather(path, tokens, reader=reader)
    assert_same(rows, model.expected(tokens))


@pytest.mark.parametrize("fault", FAULTS)
def test_an_invalid_code_names_its_row(cli, tmp_path, decoder, fault):
    model, row = damaged(fault)
    path = model.save(tmp_path / "model.gguf")
    message = cli.refusal(*cli.gather_arguments(path, TOKENS, chunk=64, decoder=decoder))
    assert_names_row(message, row)


def test_an_invalid_code_names_its_row_on_cuda(cuda_cli, tmp_path, pipeline):
    model, row = damaged("overflow")
    path = model.save(tmp_path / "model.gguf")
    arguments = cuda_cli.gather_arguments(path, TOKENS, chunk=64, pipeline=pipeline)
    assert_names_row(cuda_cli.refusal(*arguments), row)


def test_raw_output_passes_invalid_codes_through(cli, tmp_path):
    model, _ = damaged("nan scale")
    rows, _ = cli.gather(model.save(tmp_path / "model.gguf"), TOKENS, dtype="raw")
    assert_same(rows, model.expected(TOKENS, dtype="raw"))


def test_the_largest_finite_values_are_accepted(cli, tmp_path, decoder):
    model = Engram.random()
    scales = np.arange(247, 255)
    largest = np.repeat(119 - 8 * (scales - 247), 32) | np.tile([0, 0x80], 128)
    model.tables[1][model.row_ids(1, [5])[0, 0]] = np.concatenate([largest, scales])
    rows, _ = cli.gather(model.save(tmp_path / "model.gguf"), [5], decoder=decoder)
    assert_same(rows, model.expected([5]))


def test_a_bad_token_is_refused_even_when_masked(cli, path):
    arguments = cli.gather_arguments(path, [5, VOCAB_SIZE], mask=[1, 0])
    assert str(VOCAB_SIZE) in cli.refusal(*arguments)


def test_inspect(cli, model, path):
    tables = cli.report("inspect", path)["tables"]
    shape = {"heads": 24, "width": 256, "row_bytes": 264, "encoding": "e4m3_e8m0_32_row264"}
    assert len(tables) == len(model.tables)
    for table, (layer, rows) in zip(tables, model.tables.items()):
        assert table.items() >= {"layer": layer, "rows": len(rows), **shape}.items()
