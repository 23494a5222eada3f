"""`replay` on experts written, and read back, by the gguf and safetensors packages."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from ml_dtypes import bfloat16

import bundled
import expert_files
import reference
from cli import assert_same
from expert_files import EXPERTS, Q2, TOP_K, gguf_banks, random_routing, save_gguf, save_trace
from qwen_files import save_folder

# The package's size for Q8_1 is not ggml's.
TYPES = [kind for kind in Type if kind != Type.Q8_1]
# Sparse, and in another order as text than as numbers.
LAYERS = (2, 3, 10)


@pytest.fixture(scope="module")
def q2_path(tmp_path_factory):
    [path] = save_gguf(tmp_path_factory.mktemp("q2") / "model.gguf", dict.fromkeys(LAYERS, Q2))
    return path


def check_replay(cli, paths, steps=20, slots=5, **options):
    banks = gguf_banks(*paths)
    routing = random_routing(steps, len(banks))
    trace = save_trace(cli.scratch / "trace.jsonl", routing)
    served, report = cli.replay(paths[0], trace, slots, **options)
    assert_same(served, expert_files.served(banks, routing))
    misses = reference.lru_misses(routing, slots)
    assert (report["requests"], report["misses"]) == (routing.size, sum(misses))
    assert report["bytes_read"] >= np.dot(misses, [bank.shape[1] for bank in banks.values()])
    return report


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_each_ggml_type(cli, tmp_path, kind):
    paths = save_gguf(tmp_path / "model.gguf", {0: dict.fromkeys(Q2, kind)})
    check_replay(cli, paths, steps=5)
    [bank] = cli.report("inspect", paths[0])["experts"]
    assert [plane["encoding"] for plane in bank["planes"]] == [kind.name] * 3


@pytest.mark.parametrize(
    "layers",
    [
        {0: {"gate_up": Type.Q4_K, "down": Type.Q6_K}},
        {0: {"up": Type.Q4_0, "down": Type.Q5_1}},
        {1: Q2, 4: {"gate": Type.Q8_0, "up": Type.MXFP4, "down": Type.IQ4_NL}},
    ],
    ids=["fused gate and up", "no gate", "types differ by layer"],
)
def test_other_layouts(cli, tmp_path, layers):
    check_replay(cli, save_gguf(tmp_path / "model.gguf", layers))


@pytest.mark.parametrize("keys_alone", [False, True], ids=["plain", "first file has no tensors"])
def test_split_gguf_whose_layers_span_files(cli, tmp_path, keys_alone):
    layers = dict.fromkeys(LAYERS, Q2)
    options = {"split_max_tensors": 5, "small_first_shard": keys_alone}
    paths = save_gguf(tmp_path / "model.gguf", layers, **options)
    assert len(paths) > len(layers)
    check_replay(cli, paths)


@pytest.mark.parametrize("slots", [TOP_K, TOP_K + 1, EXPERTS])
def test_slot_counts(cli, q2_path, slots):
    check_replay(cli, [q2_path], steps=40, slots=slots)


def test_each_pipeline_and_reader(cli, q2_path, pipeline, reader):
    report = check_replay(cli, [q2_path], pipeline=pipeline, reader=reader)
    assert report["engine"]["reader"] == reader


def test_each_pipeline_on_cuda(cuda_cli, q2_path, pipeline):
    report = check_replay(cuda_cli, [q2_path], pipeline=pipeline)
    assert report["engine"]["device"].startswith("cuda")


def test_granite_form_under_real_routing(cli, tmp_path):
    routing = bundled.granite_routing()
    layers, experts, hidden, ffn = 24, 32, 12, 5
    rng = np.random.default_rng(7)
    shapes = {"input_linear": (experts, 2 * ffn, hidden), "output_linear": (experts, hidden, ffn)}
    tensors = {
        expert_files.granite_name(layer, plane): rng.normal(size=shape).astype(bfloat16)
        for layer in range(layers)
        for plane, shape in shapes.items()
    }
    save_folder(tmp_path, {"model_type": "granitemoe", "num_experts_per_tok": 8}, tensors)

    served, report = cli.replay(tmp_path, bundled.GRANITE_TRACE, slots=12)
    assert_same(served, expert_files.served(expert_files.granite_banks(tmp_path, layers), routing))
    assert report["requests"] == routing.size
    assert report["misses"] == sum(reference.lru_misses(routing, slots=12))


@pytest.mark.parametrize(
    ("slots", "cache_mib", "word"),
    [
        (0, 64, "slot"),
        (TOP_K - 1, 64, "slot"),
        (EXPERTS, 0, "cache_mib"),
        (EXPERTS, 1, "cache_mib"),
    ],
)
def test_too_little_room_is_refused(cli, q2_path, tmp_path, slots, cache_mib, word):
    trace = save_trace(tmp_path / "trace.jsonl", random_routing(3, len(LAYERS)))
    assert word in cli.refusal(*cli.replay_arguments(q2_path, trace, slots, cache_mib))


def test_an_unknown_expert_in_a_later_step_is_named(cli, q2_path, tmp_path):
    routing = random_routing(10, len(LAYERS))
    routing[-1, -1, -1] = 4321
    trace = save_trace(tmp_path / "trace.jsonl", routing)
    assert "4321" in cli.refusal(*cli.replay_arguments(q2_path, trace, slots=5))


def test_inspect(cli, q2_path):
    report = cli.report("inspect", q2_path)
    assert report["tables"] == []
    assert [bank["layer"] for bank in report["experts"]] == list(LAYERS)
    sizes = {"gate": 256 * 66, "up": 256 * 66, "down": 256 * 84}
    for bank in report["experts"]:
        assert (bank["experts"], bank["expert_bytes"]) == (EXPERTS, sum(sizes.values()))
        planes = [(plane["name"], plane["tensor"], plane["bytes"]) for plane in bank["planes"]]
        assert planes == [
            (name, expert_files.gguf_name(bank["layer"], name), size)
            for name, size in sizes.items()
        ]
