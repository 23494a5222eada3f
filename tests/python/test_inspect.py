"""What `inspect` says about tensors to skip and about plans is true."""

import json
import unicodedata

import numpy as np
import pytest
from ml_dtypes import bfloat16

import gguf_files
from qwen_files import INDEX, Qwen, module_name, save_folder

QWEN = Qwen.random(ngram_vocab_size_base=50)
MIB = 1 << 20


def experts(module, count, layers=2):
    rng = np.random.default_rng(count)
    return {
        f"model.layers.{layer}.mlp.{module}.{expert}.{name}.weight": rng.random((8, 8)).astype(
            bfloat16
        )
        for layer in range(layers)
        for expert in range(count)
        for name in ("w1", "w2", "w3")
    }


def write_config(cli, text):
    path = cli.scratch / "own.toml"
    path.write_text(text if cli.direct_io else f'io.direct = "off"\n{text}')
    return path


@pytest.fixture
def deepseek(cli):
    path = cli.scratch / "model.gguf"
    cli.succeed("synth", "deepseek", path, "--size=8MiB", "--top-k=3", "--ffn=1024", "--sparse")
    return path


def test_tensors_to_skip(cli, tmp_path):
    table = {name: each for name, each in QWEN.tensors().items() if ".shard_" in name}
    served = {**table, **experts("experts", 12), **experts("chunk_experts", 6)}
    save_folder(tmp_path, QWEN.config_json(), {**QWEN.tensors(), **served}, files=3)

    report = cli.report("inspect", tmp_path)
    assert [bank["experts"] for bank in report["chunk_experts"]] == [6, 6]
    assert sorted(each["name"] for each in report["external_tensors"]) == sorted(served)
    for each in report["external_tensors"]:
        stored = (tmp_path / each["file"]).read_bytes()[each["start"] : each["end"]]
        assert stored == served[each["name"]].tobytes()

    plain = cli.succeed("inspect", tmp_path)
    assert "chunks   layers 0-1: 6 experts" in plain
    assert f"must leave out {len(served)} tensors" in plain
    patterns = {line.split()[-1]: int(line.split()[0]) for line in plain.split("\n") if "*" in line}
    assert patterns == {
        f"{module_name('*')}.ngram_embedding.shard_*.weight": 16,
        **{f"model.layers.*.mlp.experts.*.w{n}.weight": 24 for n in (1, 2, 3)},
        **{f"model.layers.*.mlp.chunk_experts.*.w{n}.weight": 12 for n in (1, 2, 3)},
    }


def test_the_plan_is_what_an_engine_takes(any_cli, deepseek):
    config = write_config(any_cli, "rows.cache_mib = 7\nio.check_download = false")
    device = f"--device={any_cli.device or 'host'}"
    plan = any_cli.report("inspect", deepseek, "--config", config, device)["plan"]
    engine = any_cli.gather(deepseek, [1], config=config)[1]["engine"]
    for memory in ("host", "device"):
        total = sum(item["bytes"] for item in plan[memory])
        assert total == plan[f"{memory}_bytes"] == engine[f"{memory}_bytes"]
    assert plan["refusal"] is None


@pytest.mark.parametrize(
    ("setting", "phrase"),
    [
        ('memory.host_budget = "1 MiB"', "memory.host_budget is 1048576"),
        ("experts = { slots = 32, cache_mib = 1 }", "experts.cache_mib is 1"),
    ],
)
def test_a_refused_plan_is_no_failure(cli, deepseek, setting, phrase):
    config = write_config(cli, setting)
    report = cli.report("inspect", deepseek, "--config", config)
    assert phrase in report["plan"]["refusal"]
    assert phrase in cli.succeed("inspect", deepseek, "--config", config)


STEERING = "\x1b[2J\x9b\x7f\r\x07\u202e\nforged"


def assert_plain(text):
    assert "forged" in text
    assert "\nforged" not in text
    assert not [c for c in text if c != "\n" and unicodedata.category(c) in ("Cc", "Cf")]


def test_names_from_files_cannot_steer_the_terminal(cli, tmp_path):
    tensors = {STEERING + name: each for name, each in experts("experts", 1, layers=1).items()}
    tensors[f"{STEERING}.vision.experts.0.w1.weight"] = np.ones(1)
    folder = save_folder(tmp_path / "good", {"model_type": STEERING}, tensors)
    assert_plain(cli.succeed("inspect", folder))
    text = cli.succeed("inspect", folder, "--json")
    assert_plain(text)
    report = json.loads(text)
    assert report["family"] == STEERING
    assert all(each["name"] in tensors for each in report["external_tensors"])

    (folder / "model.safetensors").unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, STEERING)}))
    assert_plain(cli.refusal("inspect", folder))
    [path] = gguf_files.save(tmp_path / "model.gguf", STEERING, {}, {"x": np.ones(1, np.float32)})
    assert_plain(cli.refusal("inspect", path))
    assert_plain(
        cli.refusal("inspect", path, "--config", write_config(cli, f"{json.dumps(STEERING)} = 1"))
    )
    assert_plain(cli.refusal(*cli.gather_arguments(QWEN.save(tmp_path), ["\x1b\x9b\x07forged"])))


def test_a_long_name_is_cut_in_a_message(cli, tmp_path):
    QWEN.save(tmp_path, files=2)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"é" * MIB: "../x"}}))
    message = cli.refusal("inspect", tmp_path)
    assert len(message) < 5000
    assert message.endswith("expected a file inside its own folder\n")
