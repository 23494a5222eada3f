"""A damaged checkpoint is refused with the name of what is wrong."""

import json
import os

import pytest

from engram_files import Engram, key_name, tensor_name
from expert_files import Q2, gguf_name, random_routing, save_gguf, save_trace
from qwen_files import INDEX, Qwen, module_name, save_folder

TABLE = f"{module_name(1)}.ngram_embedding"


def gather_refusal(cli, checkpoint):
    return cli.refusal(*cli.gather_arguments(checkpoint, [5, 6, 7]))


def replay_refusal(cli, checkpoint):
    trace = save_trace(cli.scratch / "trace.jsonl", random_routing(steps=1, layers=2))
    return cli.refusal(*cli.replay_arguments(checkpoint, trace, slots=5))


def shorten(path, by):
    os.truncate(path, path.stat().st_size - by)


@pytest.mark.parametrize(
    ("missing", "named"),
    [
        (f"{TABLE}.shard_7.weight", f"{TABLE}.shard_7.weight"),
        (f"{TABLE}.shard_15.weight", TABLE),
        (f"{TABLE}.weight_scale", f"{TABLE}.weight_scale"),
    ],
    ids=["middle shard", "last shard", "scale"],
)
def test_qwen_missing_tensor(cli, tmp_path, missing, named):
    model = Qwen.random()
    tensors = model.tensors()
    del tensors[missing]
    assert named in gather_refusal(cli, save_folder(tmp_path, model.config_json(), tensors, 3))


def test_qwen_missing_file(cli, tmp_path):
    folder = Qwen.random().save(tmp_path, files=3)
    name = json.loads((folder / INDEX).read_text())["weight_map"][f"{TABLE}.shard_7.weight"]
    (folder / name).unlink()
    assert name in gather_refusal(cli, folder)


def test_qwen_truncated_file(cli, tmp_path):
    folder = Qwen.random().save(tmp_path)
    shorten(folder / "model.safetensors", by=1)
    # The package lays shards out by name, so this one is last.
    assert f"{TABLE}.shard_9.weight" in gather_refusal(cli, folder)


def test_qwen_config_without_eos(cli, tmp_path):
    model = Qwen.random()
    del model.config["eos_token_id"]
    assert "eos_token_id" in gather_refusal(cli, model.save(tmp_path))


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("encoding", lambda _: "e4m3_e8m0_32_row272"),
        ("primes", lambda primes: [primes[0] + 4, *primes[1:]]),
        ("multipliers", lambda values: [values[0] + 1, *values[1:]]),
        ("token_map", lambda ids: [*ids[:-1], 257]),
        ("pad_id", lambda _: None),
    ],
    ids=["other encoding", "primes do not sum", "even multiplier", "id out of range", "no pad"],
)
def test_engram_bad_key(cli, tmp_path, key, damage):
    model = Engram.random()
    path = model.save(tmp_path / "model.gguf", **{key: damage(model.keys()[key])})
    assert key_name(key) in gather_refusal(cli, path)


def test_engram_missing_table(cli, tmp_path):
    model = Engram.random()
    del model.tables[14]
    assert tensor_name(14) in gather_refusal(cli, model.save(tmp_path / "model.gguf"))


def test_engram_rows_without_scales(cli, tmp_path):
    model = Engram.random()
    model.tables[1] = model.tables[1][:, :256].copy()
    assert tensor_name(1) in gather_refusal(cli, model.save(tmp_path / "model.gguf"))


def test_engram_truncated_file(cli, tmp_path):
    path = Engram.random().save(tmp_path / "model.gguf")
    shorten(path, by=16384)
    assert tensor_name(14) in gather_refusal(cli, path)


def test_layer_without_a_down_projection(cli, tmp_path):
    [path] = save_gguf(tmp_path / "model.gguf", {0: Q2, 1: {"gate": Q2["gate"], "up": Q2["up"]}})
    assert gguf_name(1, "down") in replay_refusal(cli, path)


def test_split_gguf_missing_file(cli, tmp_path):
    paths = save_gguf(tmp_path / "model.gguf", {0: Q2, 1: Q2}, split_max_tensors=5)
    paths[1].unlink()
    assert paths[1].name in replay_refusal(cli, paths[0])
