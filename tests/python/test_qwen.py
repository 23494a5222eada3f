"""`gather` on Qwen checkpoints written by the safetensors package."""

import gzip
import hashlib
import json

import numpy as np
import pytest

import bundled
from cli import assert_same
from qwen_files import SMALL, Qwen, save_folder
from reference import Constants

TOKENS = bundled.prose(300, SMALL["vocab_size"])


@pytest.fixture(scope="module")
def model():
    return Qwen.random()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return model.save(tmp_path_factory.mktemp("qwen"), files=3)


@pytest.mark.parametrize("dtype", ["bf16", "f32", "raw"])
@pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "bf16"])
def test_each_encoding_and_dtype(cli, tmp_path, fp8, dtype):
    model = Qwen.random(fp8)
    rows, _ = cli.gather(model.save(tmp_path), TOKENS, dtype=dtype)
    assert_same(rows, model.expected(TOKENS, dtype=dtype))


@pytest.mark.parametrize("dtype", ["bf16", "f32", "raw"])
@pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "bf16"])
def test_each_encoding_and_dtype_on_cuda(cuda_cli, tmp_path, fp8, dtype):
    model = Qwen.random(fp8, ple_layer_ids=[2, 4])
    rows, _ = cuda_cli.gather(model.save(tmp_path), TOKENS, dtype=dtype, chunk=64)
    assert_same(rows, model.expected(TOKENS, dtype=dtype))


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_each_decoder_on_a_width_that_fills_no_register(cli, tmp_path, decoder, dtype):
    model = Qwen.random(ple_embed_dim=16 * 77)
    rows, report = cli.gather(model.save(tmp_path), TOKENS, dtype=dtype, decoder=decoder)
    assert report["engine"]["decoder"] == decoder
    assert_same(rows, model.expected(TOKENS, dtype=dtype))


@pytest.mark.parametrize("chunk", [1, 7, 2048, 5000])
def test_rows_do_not_depend_on_chunking(cli, model, folder, chunk):
    tokens = bundled.prose(5100, SMALL["vocab_size"])
    mask = np.random.default_rng(0).random(len(tokens)) > 0.1
    rows, report = cli.gather(folder, tokens, mask, chunk=chunk)
    assert_same(rows, model.expected(tokens, mask))
    assert report["tokens"] == len(tokens)
    assert 0 < report["p50_us"] <= report["p99_us"]


def test_a_masked_token_is_hashed_as_eos(cli, model, folder):
    rows, _ = cli.gather(folder, [5, 6, 7, 8, 9], mask=[1, 1, 0, 1, 1])
    assert_same(rows, model.expected([5, 6, SMALL["eos_token_id"], 8, 9]))


def test_repeats_in_a_batch_are_read_once(cli, folder):
    _, short = cli.gather(folder, [5, 6, 7] * 2)
    _, long = cli.gather(folder, [5, 6, 7] * 600)
    assert long["reads"] == short["reads"] > 0
    assert long["bytes_read"] == short["bytes_read"] > 0


def test_hugging_face_cache_of_symlinks(cli, model, tmp_path):
    snapshot = model.save(tmp_path / "snapshots" / "0123abcd", files=3)
    (tmp_path / "blobs").mkdir()
    for path in list(snapshot.iterdir()):
        blob = hashlib.sha256(path.read_bytes()).hexdigest()
        path.rename(tmp_path / "blobs" / blob)
        path.symlink_to(f"../../blobs/{blob}")
    rows, _ = cli.gather(snapshot, TOKENS)
    assert_same(rows, model.expected(TOKENS))


def test_several_layers_each_with_its_own_scale(cli, tmp_path):
    model = Qwen.random(ple_layer_ids=[11, 2, 4, 2])
    rows, _ = cli.gather(model.save(tmp_path, files=4), TOKENS)
    assert_same(rows, model.expected(TOKENS))


def test_shorter_last_shard(cli, tmp_path):
    model = Qwen.random(split_ngram_parts=13, make_ngram_vocab_size_divisible_by=1)
    shards = [len(tensor) for name, tensor in model.tensors().items() if ".shard_" in name]
    assert shards[-1] < shards[0]
    assert model.row_ids(1, TOKENS).max() >= sum(shards[:-1])
    rows, _ = cli.gather(model.save(tmp_path, files=2), TOKENS)
    assert_same(rows, model.expected(TOKENS))


def test_text_only_save_with_one_table_tensor(cli, model, tmp_path):
    config = model.config_json()["text_config"]
    save_folder(tmp_path, config, model.tensors(sharded=False, root="model"))
    rows, _ = cli.gather(tmp_path, TOKENS)
    assert_same(rows, model.expected(TOKENS))


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "derived"])
@pytest.mark.parametrize(
    "name",
    [
        "bigram_only",
        "base_is_prime",
        "four_gram_two_layers",
        "five_gram_unsorted_duplicate_layers_eos_list",
    ],
)
def test_other_geometries(cli, tmp_path, name, stored):
    case = bundled.case("qwen-ple-hash", name)
    model = Qwen.random(base=case["config"])
    tokens = [token for sequence in case["sequences"] for token in sequence["tokens"]]
    rows, _ = cli.gather(model.save(tmp_path, stored_constants=stored), tokens)
    assert_same(rows, model.expected(tokens))


def test_stored_constants_win_over_derived_ones(cli, model, tmp_path):
    derived = model.constants[1]
    wrapping = [2**63 - 25, -(2**61) - 1, 0x1234_5678_9ABC_DEF1]
    differing = Qwen.random(constants={1: Constants.packed(wrapping, derived.sizes[::-1])})
    assert (differing.row_ids(1, TOKENS) != model.row_ids(1, TOKENS)).any()
    rows, _ = cli.gather(differing.save(tmp_path), TOKENS)
    assert_same(rows, differing.expected(TOKENS))


@pytest.mark.parametrize(("dtype", "descr"), [("bf16", "<u2"), ("f32", "<f4"), ("raw", "|u1")])
def test_npy_output(cli, tmp_path, dtype, descr):
    model = Qwen.random(ple_layer_ids=[2, 4])
    out = tmp_path / "rows.npy"
    cli.succeed(*cli.gather_arguments(model.save(tmp_path), TOKENS, dtype=dtype, out=out))
    rows = np.load(out)
    expected = model.expected(TOKENS, dtype=dtype)
    assert (rows.shape, rows.dtype.str) == ((len(TOKENS), 2, 16, 160), descr)
    assert_same(rows.view(expected.dtype), expected)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("commas.txt", b"5,6, 7,\n8"),
        ("whitespace.txt", b" 5\t6\r\n7\n\n8\n"),
        ("list.json", json.dumps([5, 6, 7, 8], indent=1).encode()),
        ("packed.txt.gz", gzip.compress(b"5 6 7 8")),
    ],
    ids=["commas", "whitespace", "json", "gzip"],
)
def test_token_file_formats(cli, model, folder, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    rows, _ = cli.gather(folder, tmp_path / name)
    assert_same(rows, model.expected([5, 6, 7, 8]))


@pytest.mark.parametrize("token", [SMALL["vocab_size"], -1, 2**32 + 5, "seven"])
def test_a_bad_token_in_a_later_chunk_is_named(cli, folder, token):
    assert str(token) in cli.refusal(*cli.gather_arguments(folder, [*TOKENS, token], chunk=64))


def test_a_mask_of_another_length_is_refused(cli, folder):
    assert "mask" in cli.refusal(*cli.gather_arguments(folder, [5, 6, 7], mask=[1, 1]))


def test_inspect(cli, model, folder):
    report = cli.report("inspect", folder)
    expected = {"layer": 1, "rows": len(model.tables[1]), "heads": 16, "width": 160}
    [table] = report["tables"]
    assert table.items() >= {**expected, "row_bytes": 160}.items()
    assert report["experts"] == []
