"""`prefer_resident` under llama.cpp."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tiny_ggufs
from conftest import FEW_SLOTS
from test_python import run
from tiny_ggufs import EXPERTS, LAYERS, TOP_K, VOCABULARY, deepseek2, gpt_oss, qwen3, step35

SLOTS = "experts = { slots = 8, sharing = 'layer' }"
STRONG = f"prefer_resident = 'strong'\n{SLOTS}"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def steps(result):
    """The prompt's logits, and then those of each new token."""
    assert result.status == 0, result.stderr[-3000:]
    return np.frombuffer(result.stdout, np.float32).reshape(-1, VOCABULARY)


def check_each_form(launch, *command, config=STRONG):
    exact = launch(*command, config=config.replace("'strong'", "0"))
    ours = launch(*command, config=config)
    assert np.isfinite(steps(ours)).all()
    assert (steps(ours)[1:] != steps(exact)[1:]).any()
    assert ours.stats["expert_replacements"] > 0 == exact.stats["expert_replacements"]
    assert ours.stats["expert_misses"] < exact.stats["expert_misses"]
    assert "prefer_resident is on" in ours.stderr
    assert "prefer_resident" not in exact.stderr
    return steps(ours), steps(exact)


@pytest.mark.parametrize("build", [qwen3, gpt_oss, step35, deepseek2, tiny_ggufs.gemma4])
def test_each_form_of_router(launch, driver, path, build):
    ours, exact = check_each_form(launch, driver, "-r", "-n", 30, build().save(path))
    np.testing.assert_array_equal(ours[0], exact[0])


@pytest.mark.parametrize("build", [tiny_ggufs.qwen4exp, tiny_ggufs.deepseek41])
def test_models_with_tables(launch, drivers, path, build):
    check_each_form(launch, drivers["llama-cpp-python"], "-r", "-n", 30, build().save(path))


@pytest.mark.parametrize("host", ["oldest-gpu", "conda-forge"])
def test_a_router_on_a_gpu(launch, drivers, path, monkeypatch, host):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    command = drivers[host], "-g", "-p", 16, "-n", 16, deepseek2().save(path)
    ours, exact = check_each_form(
        launch, *command, config=STRONG.replace("}", ", cpu_only = true }")
    )
    np.testing.assert_allclose(ours[0], exact[0], atol=0.02)


def test_experts_on_the_gpu_count_as_resident(launch, drivers, path, monkeypatch):
    """The GPU has room for them all, and a prompt leaves them there, but for the last layer's."""
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    command = drivers["conda-forge"], "-g", "-p", 128, "-n", 60, step35().save(path)
    on_gpu, on_host = (
        launch(*command, config=STRONG.replace("}", f", {setting} }}")).stats["expert_replacements"]
        for setting in ("gpu_min_tokens = 32", "cpu_only = true")
    )
    assert on_gpu < on_host / 2


def test_0_changes_no_logit(compare, driver, path):
    compare(driver, step35().save(path), config=f"prefer_resident = 0\n{FEW_SLOTS}")


def test_only_generation_is_changed(path):
    """With passes of 32 tokens, so that the last prompt leaves one token for a pass of its own."""
    script = """
understage.llama_cpp.enable(
    prefer_resident="strong", config={"experts": {"slots": 8, "sharing": "layer"}}
)
model = llama_cpp.Llama(path, n_batch=32, n_ubatch=32, verbose=False)
wide = llama_cpp.Llama(path, n_batch=64, n_ubatch=32, verbose=False)
counts = []
for each, length in [(model, 2), (model, 3), (model, 20), (wide, 33), (wide, 1)]:
    for start in range(10):
        each.reset()
        each.eval([(start * 17 + i * i) % 200 for i in range(length)])
    counts.append(understage.llama_cpp.stats().expert_replacements)
print(counts)
"""
    *prompts, generation = run(script, qwen3().save(path))
    assert prompts == [0, 0, 0, 0]
    assert generation > 0


def test_the_used_experts_are_in_the_chosen_groups_with_the_models_own_weights(path):
    """An evaluation callback reads llama.cpp's own nodes."""
    script = """
import ctypes
understage.llama_cpp.enable(
    prefer_resident="strong", config={"experts": {"slots": 8, "sharing": "layer"}}
)
ggml, seen = llama_cpp.llama_cpp._lib, []
ggml.ggml_get_name.restype, ggml.ggml_get_data.restype = ctypes.c_char_p, ctypes.c_void_p
wanted = {"probs": 16, "probs_masked": 16, "topk": 4, "weights": 4}

@llama_cpp.ggml_backend_sched_eval_callback
def look(node, is_asking, _):
    node = ctypes.c_void_p(node)
    name = ggml.ggml_get_name(node).decode().removeprefix("ffn_moe_").removesuffix("-1")
    if name in wanted and not is_asking:
        kind = ctypes.c_int32 if name == "topk" else ctypes.c_float
        seen.append((name, list((kind * wanted[name]).from_address(ggml.ggml_get_data(node)))))
    return name in wanted or not is_asking

defaults = llama_cpp.llama_context_default_params()
defaults.cb_eval = look
llama_cpp.llama_cpp.llama_context_default_params = lambda: defaults
model = llama_cpp.Llama(path, verbose=False)
for token in range(60):
    model.eval([token])
print(json.dumps([dict(seen[start : start + 4]) for start in range(0, len(seen), 4)]))
"""
    replaced = 0
    for token in run(script, deepseek2().save(path)):
        ids, scores = token["topk"], np.array(token["probs_masked"])
        assert len(set(ids)) == TOP_K
        assert np.isfinite(scores[ids]).all()
        assert scores.argmax() in ids
        assert token["weights"] == [token["probs"][each] for each in ids]
        replaced += set(ids) != set(np.argsort(-scores)[:TOP_K])
    assert replaced > 0


def test_an_unknown_router_is_refused_by_name(launch, driver, path):
    """Grovemoe derives its chunk experts' ids from those of the others."""
    chunks = {
        f"ffn_{name}_chexps": (EXPERTS // 2, *shape[1:])
        for name in ("gate", "up", "down")
        for shape in [(tiny_ggufs.GATE_UP | tiny_ggufs.DOWN)[f"ffn_{name}_exps"]]
    }
    model = qwen3().add_layers(chunks)
    model.tensors = {name: each for name, each in model.tensors.items() if "scale" not in name}
    model.architecture = "grovemoe"
    model.keys |= {
        "expert_chunk_feed_forward_length": tiny_ggufs.FFN,
        "expert_group_scale": 0.5,
        "experts_per_group": 2,
    }
    assert launch(driver, model.save(path), config=SLOTS).status == 0
    refused = launch(driver, path, config=STRONG)
    assert refused.status != 0
    assert "prefer_resident cannot follow the router of blk.0: it chooses by" in refused.stderr


@pytest.mark.parametrize("strength", ["0.2", "-0.01", "nan", "medium"])
def test_a_strength_that_was_not_measured_is_refused(binary, strength):
    command = [binary, "llama", f"--prefer-resident={strength}", "--", "true"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    assert "expected light, strong, or a number from 0 to" in result.stderr


def test_llama_perplexity_sees_it_token_by_token(binary, programs, path, tmp_path):
    qwen3().with_words().save(path)
    text, base, stats, config = (tmp_path / name for name in ("text", "base", "stats", "config"))
    text.write_text(Path(__file__).read_text()[:300])
    config.write_text(SLOTS)

    def perplexity(strength, *more):
        ours = ["--config", config, "--stats", stats, "--prefer-resident", strength]
        own = ["-m", path, "-f", text, "-c", "64", "-b", "64", "--kl-divergence-base", base, *more]
        command = [binary, "llama", *ours, "--", programs / "llama-perplexity", *own]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def divergence(strength, tokens):
        output = perplexity(strength, "-ub", tokens, "--kl-divergence")
        return float(re.search(r"Mean +KLD: +(\S+)", output)[1])

    perplexity("0", "-ub", "1")
    assert divergence("0", "1") < 1e-4 < divergence("strong", "1")
    assert 0 < json.loads(stats.read_text())["expert_replacements"] < 400 * LAYERS * TOP_K
    divergence("strong", "64")
    assert json.loads(stats.read_text())["expert_replacements"] == 0
