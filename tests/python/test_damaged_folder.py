"""Each refusal of a Hugging Face folder names the file and tensor, with expected and actual."""

import json
import os

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from safetensors.numpy import save_file

from engram_files import Official
from qwen_files import INDEX, Qwen, changed, edit_header, module_name, nvfp4_tensors, save_folder

FILE = "model.safetensors"
MODULE = module_name(1)
TABLE = f"{MODULE}.ngram_embedding"
SCALE = f"{TABLE}.weight_scale"
MODEL = Qwen.random(ngram_vocab_size_base=50)
ROWS, SHARD_ROWS = 1408, 88
LIMIT = 64 << 20
EMBED = "layers.14.engram.embed"


def shard(number, part="weight"):
    return f"{TABLE}.shard_{number}.{part}"


def codes(*shape):
    return np.zeros(shape, float8_e4m3fn)


def without(part):
    return {name: None for name in MODEL.tensors() if part in name}


TENSOR_FAULTS = {
    "dtype": (
        {shard(0): np.zeros((88, 160), np.int8)},
        FILE,
        shard(0),
        "I8 [88, 160], expected BF16",
    ),
    "mixed dtypes": (
        {shard(3): np.zeros((88, 160), bfloat16)},
        shard(3),
        "BF16 [88, 160], expected F8",
    ),
    "width": (
        {shard(3): codes(88, 159)},
        FILE,
        shard(3),
        "[88, 159], expected F8_E4M3 [rows, 160]",
    ),
    "rank": ({shard(3): codes(88, 160, 1)}, shard(3), "[88, 160, 1], expected"),
    "scalar shard": ({shard(0): codes()}, shard(0), "[], expected"),
    "empty shard": ({shard(3): codes(0, 160)}, shard(3), "[0, 160], expected"),
    "missing shards": (
        {shard(2): None, shard(15): None},
        "1232 rows in 14 shards, expected 1408 rows in 16 shards",
        f"missing: {shard(2)}, {shard(15)}",
    ),
    "most shards missing": ({shard(n): None for n in range(1, 16)}, f"{shard(8)}, and more"),
    "extra shard": (
        {shard(16): codes(88, 160)},
        "1496 rows in 17 shards, expected 1408 rows in 16",
    ),
    "far shard": ({shard(2**32 - 1): codes(1, 160)}, f"missing: {shard(16)}"),
    "covers too much": ({shard(15): codes(89, 160)}, FILE, shard(15), "1409 rows", "1408 rows"),
    "uneven shards": (
        {shard(0): codes(87, 160), shard(1): codes(89, 160)},
        f"{shard(0)} has 87 rows, expected 88",
    ),
    "one tensor too long": (
        {**without(".shard_"), f"{TABLE}.weight": codes(ROWS + 1, 160)},
        f"{FILE}: tensor {TABLE}.weight has 1409 rows, expected 1408",
    ),
    "one tensor too short": (
        {**without(".shard_"), f"{TABLE}.weight": codes(ROWS - 1, 160)},
        "has 1407 rows, expected 1408",
    ),
    "padded number": ({shard("03"): codes(88, 160)}, shard(3), "is a duplicate of", shard("03")),
    "whole and sharded": ({f"{TABLE}.weight": codes(ROWS, 160)}, "is a duplicate of", shard(0)),
    "unknown name": ({f"{TABLE}.part3.weight": codes(1, 160)}, "part3.weight has an unknown name"),
    "scale in a shard": ({shard(3, "scales"): codes(88, 1)}, shard(3, "scales"), "has no place"),
    "no shards": (without(".shard_"), "the table is absent", shard(0)),
    "no module": (without(".ple."), "the table is absent", "ple_layer_ids names layer 2"),
    "two prefixes": (
        {shard(0).replace("model.", "", 1): codes(1, 1)},
        "layer 1 has tensors under both",
    ),
    "unnamed layer": (
        {shard(0).replace(".1.", ".5."): codes(88, 160)},
        FILE,
        "layers.5.ple",
        "is a table on layer 5, but ple_layer_ids, which counts from 1, is [2]",
    ),
    "scales for too few rows": (
        {SCALE: np.ones((ROWS - 1, 1), bfloat16)},
        SCALE,
        "expected one BF16 or F32 value for the table, or one for each of 1408 rows",
    ),
    "scales for one shard only": (
        {SCALE: None, shard(0, "weight_scale"): np.ones(88, bfloat16)},
        f"{shard(1, 'weight_scale')} is missing",
    ),
    "scales of both kinds": (
        {shard(3, "weight_scale"): np.ones(88, bfloat16)},
        f"{shard(3, 'weight_scale')} has no place",
    ),
    "scales of two types": (
        {
            SCALE: None,
            **{shard(n, "weight_scale"): np.ones(88, bfloat16) for n in range(15)},
            shard(15, "weight_scale"): np.ones(88, np.float32),
        },
        "is F32 [88], expected BF16 as in",
    ),
    "integer scale": ({SCALE: np.ones(1, np.int32)}, FILE, SCALE, "is I32 [1], expected one"),
    **{
        f"scale {text}": (
            {SCALE: np.array([float(text)], bfloat16)},
            f"{SCALE} is {text}, expected",
        )
        for text in ("0", "-2", "inf", "NaN")
    },
    "constants' length": (
        {f"{MODULE}.layer_multipliers": np.ones(2, np.int64)},
        "[2], expected I64 [3]",
    ),
    "empty head": (
        {f"{MODULE}.ngram_heads_vocab_sizes": np.zeros(16, np.int64)},
        "ngram_heads_vocab_sizes holds 0, expected at least 1",
    ),
    "heads beyond the table": (
        {f"{MODULE}.ngram_heads_offsets": np.full(16, 2**63 - 1)},
        "has 1408 rows in 16 shards, expected 92233720368547",
    ),
}


@pytest.mark.parametrize("fault", TENSOR_FAULTS)
def test_qwen_tensors(cli, tmp_path, fault):
    changes, *phrases = TENSOR_FAULTS[fault]
    save_folder(tmp_path, MODEL.config_json(), changed(MODEL.tensors(), changes))
    cli.assert_refused(tmp_path, *phrases)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({shard(3, "weight_scale"): None}, f"{shard(3, 'weight_scale')} is missing"),
        ({shard(3, "weight_scale"): codes(88, 5)}, "[88, 5], expected F8_E4M3 [88, 10]"),
        ({shard(3): np.zeros((88, 160), np.uint8)}, "[88, 160], expected U8 [rows, 80]"),
        ({f"{SCALE}_2": None}, f"{SCALE}_2 is missing"),
        ({f"{SCALE}_2": np.zeros((), np.float32)}, f"{SCALE}_2 is 0, expected a finite positive"),
    ],
)
def test_nvfp4_tensors(cli, tmp_path, changes, phrase):
    tensors = nvfp4_tensors(MODULE, np.zeros((ROWS, 80), np.uint8), codes(ROWS, 10), 1, 16)
    cli.assert_refused(
        save_folder(tmp_path, MODEL.config_json(), changed(tensors, changes)), phrase
    )


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        (
            {"split_ngram_parts": 8},
            "16 shards, expected 1408 rows in 8 shards, as split_ngram_parts",
        ),
        ({"split_ngram_parts": 0}, "config.json: split_ngram_parts is 0, expected 1 to"),
        ({"ple_layer_ids": None}, "is a table on layer 1, but ple_layer_ids"),
        ({"ple_layer_ids": [0]}, "config.json: ple_layer_ids is {0}, expected"),
        ({"ple_embed_dim": 2561}, "ple_embed_dim is 2561, expected a multiple of the 16 heads"),
        ({"ngram_size": 17}, "config.json: ngram_size is 17, expected 2 to 16"),
        ({"ngram_size": "3"}, 'config.json: ngram_size: invalid type: string "3", expected u64'),
    ],
)
def test_qwen_config(cli, tmp_path, changes, phrase):
    cli.assert_refused(
        save_folder(tmp_path, changed(MODEL.config, changes), MODEL.tensors()), phrase
    )


def entry(name, **fields):
    return lambda header: header[name].update(fields)


def overlap(header):
    header[shard(3)]["data_offsets"] = [at + 1 for at in header[shard(4)]["data_offsets"]]


def repeat(header):
    return json.dumps(header).replace("shard_4.", "shard_3.").encode()


HEADER_FAULTS = {
    "unknown dtype": (entry(shard(3), dtype="F3"), f"{shard(3)} has the unknown dtype F3"),
    "offsets and shape": (entry(shard(3), shape=[87, 160]), shard(3), "expected 13920 bytes for"),
    "backwards": (entry(shard(3), data_offsets=[14080, 0]), shard(3), "14080..0, expected 14080"),
    "overflow": (entry(shard(3), shape=[2**63, 160]), shard(3), "whose size overflows"),
    "five dimensions": (entry(shard(3), shape=[1, 1, 1, 88, 160]), shard(3), "has 5 dimensions"),
    "negative": (entry(shard(3), shape=[-88, 160]), shard(3), "`-88`, expected u64"),
    "beyond the file": (
        entry(shard(3), data_offsets=[2**64 - 14081, 2**64 - 1]),
        f"{shard(3)} ends at byte 184467440737095",
        "but the file has",
    ),
    "overlap": (overlap, f"{shard(3)} has offsets", "which overlap", shard(4)),
    "listed twice": (repeat, f"{shard(3)} is listed twice"),
    "a list": (lambda _: b"[]", "expected a JSON object"),
    "empty": (lambda _: b"", "bad safetensors header"),
    "trailing text": (lambda header: json.dumps(header).encode() + b"x", "trailing characters"),
    "not UTF-8": (lambda _: b'{"__metadata__": {"a": "\xff"}}', "expected UTF-8"),
}


@pytest.mark.parametrize("indexed", [False, True], ids=["one file", "index"])
@pytest.mark.parametrize("fault", HEADER_FAULTS)
def test_header(cli, tmp_path, fault, indexed):
    edit, *phrases = HEADER_FAULTS[fault]
    edit_header(MODEL.save(tmp_path) / FILE, edit)
    if indexed:
        write_index(tmp_path)
    cli.assert_refused(tmp_path, f"{FILE}: ", *phrases)


@pytest.mark.parametrize(
    ("claimed", "size"), [(LIMIT + 1, 2 * LIMIT), (993, 1000), (2**64 - 1, 1000)]
)
def test_header_length(cli, tmp_path, claimed, size):
    (MODEL.save(tmp_path) / FILE).write_bytes(claimed.to_bytes(8, "little"))
    os.truncate(tmp_path / FILE, size)
    phrase = f"claims {claimed} bytes, but the file has {size} and the limit is {LIMIT}"
    cli.assert_refused(tmp_path, FILE, phrase)


def write_index(folder, changes=()):
    """A file with the usual name would be used instead of the index, so that is renamed."""
    if (folder / FILE).exists():
        (folder / FILE).rename(folder / f"only-{FILE}")
    weight_map = {**dict.fromkeys(MODEL.tensors(), f"only-{FILE}"), **dict(changes)}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("name", [f"../model/{FILE}", f"a/../{FILE}", "absolute", ""])
def test_index_names_a_file_outside_its_folder(cli, tmp_path, name):
    folder = MODEL.save(tmp_path / "model")
    write_index(folder, {shard(3): str(folder / FILE) if name == "absolute" else name})
    cli.assert_refused(folder, INDEX, shard(3), "expected a file inside its own folder")


def test_index_and_files_disagree(cli, tmp_path):
    MODEL.save(tmp_path)
    save_file({shard(3): codes(SHARD_ROWS, 160)}, tmp_path / "second")
    write_index(tmp_path, {shard(3): "second"})
    assert cli.report("inspect", tmp_path)["external_tensors"][3]["file"].endswith("second")
    write_index(tmp_path, {shard(2): "second"})
    cli.assert_refused(tmp_path, f"second: tensor {shard(2)} is missing, though {INDEX} puts it")


def test_index_repeats_a_name_or_names_too_many_files(cli, tmp_path):
    write_index(MODEL.save(tmp_path))
    (tmp_path / INDEX).write_text('{"weight_map": {"a": "x", "a": "y"}}')
    cli.assert_refused(tmp_path, f"{INDEX}: tensor a is listed twice")
    write_index(tmp_path, {str(number): str(number) for number in range(2**16)})
    cli.assert_refused(tmp_path, f"{INDEX}: it names more than 65536 files")


def sparse(path):
    path.touch()
    os.truncate(path, LIMIT + 1)


@pytest.mark.parametrize(
    ("name", "replace", "phrase"),
    [
        (FILE, lambda path: path.symlink_to("gone"), "it is a dangling link to gone"),
        (INDEX, lambda path: path.symlink_to("gone"), "it is a dangling link to gone"),
        (FILE, os.mkfifo, "it is a pipe, expected a regular file"),
        ("config.json", os.mkfifo, "it is a pipe, expected a regular file"),
        (FILE, os.mkdir, "it is a folder, expected a regular file"),
        (FILE, lambda path: path.write_bytes(b"abc"), "it has 3 bytes, expected a safetensors"),
        (FILE, lambda _: None, f"expected {INDEX} or {FILE} here"),
        ("config.json", lambda _: None, "No such file"),
        ("config.json", sparse, f"it has {LIMIT + 1} bytes, expected at most {LIMIT}"),
        ("config.json", lambda path: path.write_text("[]"), "bad JSON"),
        ("config.json", lambda path: path.write_bytes(b"\xff"), "expected UTF-8 JSON"),
        ("config.json", lambda path: path.write_bytes(b'{"a": "\xe9"}'), "save it as UTF-8"),
        ("config.json", lambda path: path.write_text("{}", "utf-16-le"), "save it as UTF-8"),
        (INDEX, lambda path: path.write_text("{}"), "missing field `weight_map`"),
    ],
)
def test_discovery(cli, tmp_path, name, replace, phrase):
    path = MODEL.save(tmp_path) / name
    (tmp_path / FILE if name == INDEX else path).unlink()
    replace(path)
    cli.assert_refused(tmp_path, name, phrase)


def test_a_folder_with_nothing_to_serve(cli, tmp_path):
    tensors = {"model.layers.0.mlp.experts.0.up_proj.trellis": codes(1)}
    save_folder(tmp_path, {"model_type": "olmoe"}, tensors)
    cli.assert_refused(tmp_path, "the form of tensor", "up_proj.trellis is unknown")
    save_folder(tmp_path, {"model_type": "olmoe"}, {"model.norm.weight": codes(1)})
    cli.assert_refused(tmp_path, "this olmoe checkpoint has no n-gram table")


@pytest.mark.parametrize(
    ("part", "changes", "phrase"),
    [
        ("tensors", {f"{EMBED}.scale": None}, f"tensor {EMBED}.scale is missing"),
        ("tensors", {f"{EMBED}.weight": None, f"{EMBED}.scale": None}, "the table is absent"),
        ("tensors", {f"{EMBED}.weight": codes(9, 256)}, "[9, 256], expected F8_E4M3 [5014, 256]"),
        ("tensors", {f"{EMBED}.scale": codes(5014, 8)}, "F8_E4M3 [5014, 8], expected F8_E8M0"),
        (
            "config",
            {"engram_layer_ids": [1]},
            "is a table on layer 14, but engram_layer_ids is [1]",
        ),
        ("config", {"engram_layer_ids": [1, 1]}, "is [1, 1], expected at most 64 distinct layers"),
        ("config", {"engram_num_embeddings": [7, 8]}, "is [7, 8], expected [1998, 5014]"),
        ("config", {"engram_n_heads": None}, "config.json: engram_n_heads is missing"),
        ("config", {"engram_head_dim": 250}, "engram_head_dim is 250, expected a multiple of 32"),
        ("config", {"engram_pad_token_id": 999}, "engram_pad_token_id is 999, expected 0 to"),
        ("config", {"engram_compressed_vocab_size": 77}, "ids, expected 77 as engram_compressed"),
        ("tokenizer", {"added_tokens": [{"id": 2**60, "content": ""}]}, "no token has id 291"),
        ("tokenizer", {"model": {"vocab": []}}, "tokenizer.json: bad JSON"),
    ],
)
def test_deepseek(cli, tmp_path, part, changes, phrase):
    official = Official.random()
    setattr(official, part, changed(getattr(official, part), changes))
    cli.assert_refused(official.save(tmp_path), phrase)


def test_deepseek_without_its_tokenizer(cli, tmp_path):
    (Official.random().save(tmp_path) / "tokenizer.json").unlink()
    cli.assert_refused(tmp_path, "tokenizer.json", "No such file")
