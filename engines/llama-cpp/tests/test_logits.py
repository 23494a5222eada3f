"""Through evictions, the logits are stock llama.cpp's, bit for bit."""

import subprocess

import numpy as np
import pytest

import tiny_ggufs
from tiny_ggufs import (
    EXPERTS,
    LAYERS,
    TOP_K,
    deepseek2,
    deepseek41,
    gemma4,
    gpt_oss,
    mixed,
    one_choice,
    qwen3,
    qwen4exp,
    step35,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K_M"])
def test_granite(compare, driver, granite, name):
    run = compare(driver, "-p", 30, "-n", 4, granite(name), config="", memory="800MiB")
    assert run.stats["expert_evictions"] > 0
    assert "understage: serving" in run.stderr
    assert "experts were in memory" in run.stderr


def log_probabilities(output, steps):
    logits = np.frombuffer(output, np.float32).reshape(steps, -1).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K_M"])
def test_granite_against_the_default_repacking(launch, driver, granite, name):
    """Served experts are not repacked, so they round differently, within a documented bound."""
    command = [str(part) for part in (driver, "-r", "-p", 30, "-n", 15, granite(name))]
    stock = log_probabilities(subprocess.run(command, capture_output=True, check=True).stdout, 16)
    run = launch(*command, config="", memory="800MiB")
    assert run.stats["expert_evictions"] > 0
    divergences = (np.exp(stock) * (stock - log_probabilities(run.stdout, 16))).sum(axis=1)
    print(f"KL divergence: mean {divergences.mean():.5f}, largest {divergences.max():.5f}")
    assert divergences.mean() <= 0.03


@pytest.mark.parametrize("build", [qwen3, gpt_oss, step35, gemma4, deepseek2, mixed, one_choice])
def test_each_form_of_chain(compare, driver, path, build):
    run = compare(driver, "-n", 30, build().save(path))
    assert run.stats["expert_evictions"] > 0
    assert "products of its own" not in run.stderr


@pytest.mark.parametrize("build", [qwen3, gpt_oss, step35, gemma4])
def test_a_prompt_asks_for_an_expert_once_a_layer(compare, driver, path, build):
    run = compare(driver, "-p", 200, "-n", 0, build().save(path))
    # The last layer may be computed for the last token alone.
    assert (LAYERS - 1) * EXPERTS // 2 < run.stats["expert_requests"] <= LAYERS * EXPERTS
    assert run.stats["experts_read"] <= LAYERS * EXPERTS


@pytest.mark.parametrize("build", [qwen4exp, deepseek41])
def test_tables_and_experts_of_both_families(compare, drivers, path, build):
    run = compare(drivers["llama-cpp-python"], "-p", 60, "-n", 30, build().save(path))
    assert run.stats["expert_evictions"] > 0
    only_tables = "experts.layers = []\nrows.cache_mib = 1"
    run = compare(drivers["llama-cpp-python"], "-p", 60, path, config=only_tables)
    assert run.stats["expert_requests"] == 0
    # Each token has at least four rows of 34 bytes.
    assert run.stats["useful_bytes"] > 60 * 2 * 34


def test_a_rescaled_chain_asks_for_an_expert_once_a_layer(compare, drivers, path):
    run = compare(drivers["llama-cpp-python"], "-p", 200, "-n", 0, tiny_ggufs.mellum().save(path))
    assert run.stats["expert_requests"] <= LAYERS * EXPERTS


def test_a_model_with_only_a_table(compare, driver, path):
    run = compare(driver, gemma4(has_experts=False).save(path), config="rows.cache_mib = 1")
    assert "a table of" in run.stderr


def test_split_files(compare, driver, path):
    first = gemma4().save(path, split_max_tensors=7)
    assert first != path
    assert compare(driver, first).stats["expert_evictions"] > 0


def test_only_some_layers(compare, driver, path):
    config = "experts = { slots = 5, layers = [1] }"
    run = compare(driver, "-p", 1, "-n", 9, qwen3().save(path), config=config)
    assert run.stats["expert_requests"] == 10 * TOP_K


def test_contexts_of_two_models_compute_at_once(compare, driver, tmp_path):
    paths = [build().save(tmp_path / f"{build.__name__}.gguf") for build in (gpt_oss, gemma4)]
    run = compare(
        driver,
        "-x",
        2,
        "-n",
        20,
        *paths,
        paths[0],
        config="experts = { slots = 4, sharing = 'layer' }",
    )
    assert run.stderr.count("understage: serving") == 3


@pytest.mark.parametrize("at", [1, 30, 45, 60])
def test_an_aborted_prompt_leaves_no_trace(compare, driver, path, at):
    compare(driver, "-a", at, gpt_oss().save(path))


def test_a_warm_up_reads_nothing(compare, drivers, path):
    run = compare(drivers["conda-forge"], "-w", "-p", 1, "-n", 0, qwen3().save(path))
    assert run.stats["expert_requests"] == LAYERS * TOP_K


@pytest.mark.parametrize("projections", [["down"], ["gate", "up", "down"]])
def test_a_lora_on_the_experts(compare, driver, path, tmp_path, projections):
    model = qwen3()
    lora = tiny_ggufs.save_lora(tmp_path / "lora.gguf", model, projections)
    run = compare(driver, "-l", lora, model.save(path))
    assert "computes the experts' LoRA itself" in run.stderr
    assert run.stdout != compare(driver, path).stdout


@pytest.mark.parametrize("build", [gpt_oss, step35, gemma4])
def test_a_program_that_looks_at_every_node(compare, driver, path, build):
    compare(driver, "-e", "-n", 2, build().save(path))
