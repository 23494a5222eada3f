"""`gather` on Qwen's NVFP4 and GGUF tables, and on safetensors tables under other names."""

import json

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from ml_dtypes import bfloat16, float8_e4m3fn

import bundled
import gguf_files
import reference
from cli import assert_same
from qwen_files import (
    INDEX,
    JOINED,
    SMALL,
    Qwen,
    edit_header,
    head_tensors,
    module_name,
    nvfp4_tensors,
    save_folder,
)

TOKENS = bundled.prose(100, SMALL["vocab_size"])
MODEL = Qwen.random(ngram_vocab_size_base=50)
ROW_IDS = MODEL.row_ids(1, TOKENS)
ROWS = len(MODEL.tables[1])
# 160 is not a multiple of a K-quant's block.
TYPES = [kind for kind in gguf_files.ROW_TYPES if GGML_QUANT_SIZES[kind][0] <= 32]
Q8_0 = gguf_files.random_rows(Type.Q8_0, ROWS, 160)


def check_gguf(cli, tensors, stored=Q8_0, kind=Type.Q8_0, keys=(), **writer_options):
    keys = {**MODEL.gguf_keys(), **dict(keys)}
    paths = gguf_files.save(cli.scratch / "model.gguf", "qwen4exp", keys, tensors, **writer_options)
    rows, _ = cli.gather(paths[0], TOKENS, dtype="f32")
    assert_same(rows, gguf_files.dequantise(stored[ROW_IDS], kind))
    return paths


@pytest.mark.parametrize("parts", [16, None], ids=["sharded", "one tensor"])
def test_nvfp4(any_cli, tmp_path, parts):
    rng = np.random.default_rng(0)
    packed = rng.integers(0, 256, (ROWS, 80), np.uint8)
    scales = rng.integers(0, 0x7F, (ROWS, 10), np.uint8)
    scale_2 = np.float32(0.000371)
    tensors = nvfp4_tensors(module_name(1), packed, scales, scale_2, parts)
    folder = save_folder(tmp_path, MODEL.config_json(), tensors, files=3)

    values = reference.decode_nvfp4(packed[ROW_IDS], scales[ROW_IDS], scale_2)
    for dtype, expected in {
        "f32": values.view(np.uint32),
        "bf16": values.astype(bfloat16).view(np.uint16),
        "raw": np.hstack([packed, scales])[ROW_IDS],
    }.items():
        assert_same(any_cli.gather(folder, TOKENS, dtype=dtype)[0], expected)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("model.language_model.", ""),
        lambda name: name.replace("model.language_model.", "language_model.model."),
        lambda name: name.replace("shard_", "shards."),
    ],
    ids=["no prefix", "another prefix", "shards.N"],
)
def test_other_names(cli, tmp_path, rename):
    tensors = {rename(name): tensor for name, tensor in MODEL.tensors().items()}
    config = {"model_type": "qwen4_moe_text", **MODEL.config}
    rows, _ = cli.gather(save_folder(tmp_path, config, tensors, files=2), TOKENS)
    assert_same(rows, MODEL.expected(TOKENS))


def test_fewer_shards_than_parts(cli, tmp_path):
    model = Qwen.random(ngram_vocab_size_base=50, split_ngram_parts=500)
    assert 1 < sum(".shard_" in name for name in model.tensors()) < 500
    # Enough files for their headers to be read on several threads.
    rows, _ = cli.gather(model.save(tmp_path, files=40), TOKENS)
    assert_same(rows, model.expected(TOKENS))


def test_what_is_not_served_may_be_strange_or_absent(cli, tmp_path):
    draft = f"mtp.{module_name(0)}.ngram_embedding.weight"
    tensors = {**MODEL.tensors(), "odd": np.ones((1,) * 6, np.uint8), draft: np.ones(3, np.uint8)}
    config = {**MODEL.config_json(), "limits": [float("inf"), -float("inf"), float("nan")]}
    config["model_type"] = 'qwen "NaN'
    path = save_folder(tmp_path, config, tensors) / "model.safetensors"
    edit_header(path, lambda header: header["odd"].update(dtype="F3_E1M1"))
    weight_map = {**dict.fromkeys(tensors, f"./{path.name}"), "lm_head.weight": "never-fetched"}
    # JSON may escape any character.
    index = json.dumps({"weight_map": weight_map}).replace("shard_", "shard\\u005f")
    (tmp_path / INDEX).write_text(index)
    assert_same(cli.gather(tmp_path, TOKENS)[0], MODEL.expected(TOKENS))
    assert cli.report("inspect", tmp_path)["family"] == 'qwen "NaN'


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_gguf_of_each_type(any_cli, kind):
    stored = gguf_files.random_rows(kind, ROWS, 160)
    check_gguf(any_cli, {JOINED: (stored, kind)}, stored, kind)


@pytest.mark.parametrize("spare", [0, 7])
def test_gguf_needs_only_the_addressed_rows(cli, spare):
    check_gguf(cli, {JOINED: (Q8_0[: MODEL.constants[1].rows + spare], Type.Q8_0)})


def test_gguf_with_a_tensor_for_each_head_over_several_files(cli):
    tensors = head_tensors(MODEL.constants[1], Q8_0, Type.Q8_0)
    # Spare rows in one head must not shift the next.
    first = "ple_ngram_embd.0.weight"
    tensors[first] = (np.vstack([tensors[first][0], Q8_0[:3]]), Type.Q8_0)
    paths = check_gguf(cli, tensors, split_max_tensors=5, small_first_shard=True)
    assert len(paths) == 5


@pytest.mark.parametrize(
    ("keys", "tensors"),
    [
        ({"tokenizer.ggml.tokens": ["x"] * 1000}, {}),
        ({}, {"token_embd.weight": np.ones((1000, 2), np.float16)}),
    ],
    ids=["tokens", "embedding"],
)
def test_gguf_vocabulary_from_elsewhere(cli, keys, tensors):
    tensors = {**tensors, JOINED: (Q8_0, Type.Q8_0)}
    [path] = check_gguf(cli, tensors, keys={"vocab_size": None, **keys})
    assert cli.report("inspect", path)["tables"][0]["vocab_size"] == 1000


def test_an_unknown_type_elsewhere_does_not_matter(cli, tmp_path):
    other = np.ones((2, 8), np.float32)
    tensors = {"before": other, JOINED: (Q8_0, Type.Q8_0), "after": other}
    [path] = gguf_files.save(tmp_path / "model.gguf", "qwen4exp", MODEL.gguf_keys(), tensors)
    gguf_files.patch_record(path, "before", type_id=101)
    gguf_files.patch_record(path, "after", type_id=104)
    assert_same(cli.gather(path, TOKENS, dtype="raw")[0], Q8_0[ROW_IDS])


def with_table(table, scales=None):
    """The model's tensors with another table, and with `scales` by their names in it."""
    stem = f"{module_name(1)}.ngram_embedding"
    shards = {f"shard_{n}.weight": shard for n, shard in enumerate(np.split(table, 16))}
    others = {name: each for name, each in MODEL.tensors().items() if stem not in name}
    return {
        **others,
        **{f"{stem}.{name}": each for name, each in {**shards, **(scales or {})}.items()},
    }


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_wider_floats(any_cli, tmp_path, dtype):
    table = np.random.default_rng(0).normal(size=(ROWS, 160)).astype(dtype)
    save_folder(tmp_path, MODEL.config_json(), with_table(table), files=2)
    values = table[ROW_IDS].astype(np.float32)
    assert_same(any_cli.gather(tmp_path, TOKENS, dtype="f32")[0], values.view(np.uint32))
    assert_same(any_cli.gather(tmp_path, TOKENS)[0], values.astype(bfloat16).view(np.uint16))


@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
@pytest.mark.parametrize("sharded", [False, True], ids=["one tensor of scales", "in each shard"])
def test_fp8_with_a_scale_for_each_row(any_cli, tmp_path, dtype, sharded):
    codes = np.where(MODEL.tables[1] & 0x7F == 0x7F, 0, MODEL.tables[1]).view(float8_e4m3fn)
    scales = np.exp(np.random.default_rng(0).uniform(-95, 5, (ROWS, 1))).astype(dtype)
    named = {f"shard_{n}.weight_scale": part for n, part in enumerate(np.split(scales, 16))}
    tensors = with_table(codes, named if sharded else {"weight_scale": scales.ravel()})
    save_folder(tmp_path, MODEL.config_json(), tensors, files=3)

    values = (codes.astype(np.float32) * scales.astype(np.float32)).astype(bfloat16)
    for name, expected in {
        "bf16": values.view(np.uint16),
        "f32": values.astype(np.float32).view(np.uint32),
        "raw": np.hstack([codes.view(np.uint8), scales.view(np.uint8)]),
    }.items():
        assert_same(any_cli.gather(tmp_path, TOKENS, dtype=name)[0], expected[ROW_IDS])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_json_from_other_editors(cli, tmp_path, encoding):
    for path in MODEL.save(tmp_path, files=2).glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2)
        path.write_bytes(f"\ufeff\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert_same(cli.gather(tmp_path, TOKENS)[0], MODEL.expected(TOKENS))
