"""`synth` writes files that the formats' own packages open, and that gather as they read them."""

import json

import numpy as np
import pytest
import safetensors
from gguf import GGUFReader
from ml_dtypes import bfloat16

import bundled
import expert_files
import reference
from cli import assert_same
from engram_files import Engram, key_name, tensor_name
from qwen_files import CONSTANT_TENSORS, INDEX, Qwen

TOKENS = bundled.prose(500)
SIZE = 8 << 20


def read_qwen(folder):
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    tensors = {}
    for file_name in set(weight_map.values()):
        for name, tensor in safetensors.deserialize((folder / file_name).read_bytes()):
            assert weight_map.pop(name) == file_name
            tensors[name.partition(".ple.ple_embedding.")[2]] = tensor
    assert weight_map == {}

    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    [layer] = reference.qwen_constants(config)
    stored = {
        field: np.frombuffer(tensors[name]["data"], "<i8").tolist()
        for name, field in CONSTANT_TENSORS.items()
    }
    count = sum(".shard_" in name for name in tensors)
    shards = [tensors[f"ngram_embedding.shard_{number}.weight"] for number in range(count)]
    table = np.vstack([np.frombuffer(s["data"], "u1").reshape(s["shape"][0], -1) for s in shards])
    scale = None
    if shards[0]["dtype"] != "BF16":
        assert shards[0]["dtype"] == "F8_E4M3"
        scale = np.frombuffer(tensors["ngram_embedding.weight_scale"]["data"], bfloat16)
    return Qwen(config, {layer: reference.Constants(**stored)}, {layer: table}, {layer: scale})


def read_engram(path):
    file = GGUFReader(path)

    def key(name):
        return file.fields[key_name(name)].contents()

    layers = key("layer_ids")
    multipliers = np.reshape(key("multipliers"), (len(layers), 4)).tolist()
    primes = np.reshape(key("primes"), (len(layers), 24)).tolist()
    constants = dict(zip(layers, map(reference.Constants.packed, multipliers, primes)))
    tensors = {tensor.name: tensor.data for tensor in file.tensors}
    tables = {layer: tensors[tensor_name(layer)].view(np.uint8) for layer in layers}
    token_map = np.array(key("token_map"))
    return Engram(token_map, key("compressed_vocab_size"), key("pad_id"), constants, tables)


def assert_is_filled_to_size(model):
    tables = model.tables.values()
    # The size is approximate: head sizes are successive primes, which spread in a small table.
    assert sum(table.nbytes for table in tables) == pytest.approx(SIZE, rel=0.5)
    # Equal rows would hide a wrong row id.
    for table in tables:
        assert len({row.tobytes() for row in table}) == len(table)


@pytest.mark.parametrize("dtype", ["fp8", "bf16"])
def test_qwen(cli, tmp_path, dtype):
    folder = tmp_path / "qwen"
    cli.succeed("synth", "qwen", folder, "--size", "8MiB", "--dtype", dtype)
    model = read_qwen(folder)
    assert model.constants == reference.qwen_constants(model.config)
    assert [scale is None for scale in model.scales.values()] == [dtype == "bf16"]
    assert_is_filled_to_size(model)
    rows, _ = cli.gather(folder, TOKENS)
    assert_same(rows, model.expected(TOKENS))


def test_the_seed_alone_decides_the_rows(cli, tmp_path):
    def rows(name, seed):
        cli.succeed("synth", "qwen", tmp_path / name, "--size", "1MiB", "--seed", seed)
        [table] = read_qwen(tmp_path / name).tables.values()
        return table.tobytes()

    assert rows("first", 1) == rows("again", 1) != rows("other", 2)


def test_deepseek(cli, tmp_path):
    path = tmp_path / "model.gguf"
    experts = ["--expert-layers", 2, "--experts", 6, "--top-k", 2, "--hidden", 512, "--ffn", 256]
    cli.succeed("synth", "deepseek", path, "--size", "8MiB", *experts)
    model = read_engram(path)
    assert_is_filled_to_size(model)
    rows, _ = cli.gather(path, TOKENS)
    assert_same(rows, model.expected(TOKENS))

    banks = expert_files.gguf_banks(path)
    assert [len(np.unique(bank[:, :64], axis=0)) for bank in banks.values()] == [6, 6]
    routing = expert_files.random_routing(steps=12, layers=2, experts=6, top_k=2)
    trace = expert_files.save_trace(tmp_path / "trace.jsonl", routing, experts=6)
    served, _ = cli.replay(path, trace, slots=3)
    assert_same(served, expert_files.served(banks, routing))


@pytest.mark.parametrize(
    ("family", "name", "rows"),
    [("qwen", "qwen", [320_001_536]), ("deepseek", "model.gguf", [384_006_168, 384_016_682])],
)
def test_published_size_as_sparse_files(cli, tmp_path, family, name, rows):
    path = tmp_path / name
    cli.succeed("synth", family, path, "--size", "published", "--sparse")
    assert [table["rows"] for table in cli.report("inspect", path)["tables"]] == rows
    assert sum(file.stat().st_blocks for file in tmp_path.rglob("*")) * 512 < 64 << 20
