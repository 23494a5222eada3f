"""Served experts on a GPU. Mesa's software Vulkan stands in for one, so this shows no speed."""

import json
import subprocess

import numpy as np
import pytest

from conftest import FEW_SLOTS
from tiny_ggufs import EXPERTS, LAYERS, TOP_K, VOCABULARY, deepseek2, gpt_oss, mixed, qwen3

PROMPT = 512
# The last layer is computed for the last token alone.
PROMPT_PAIRS = (LAYERS - 1) * PROMPT * TOP_K
NO_HOT_SLOTS = "experts = { slots = 5, sharing = 'layer', gpu_cache_mib = 0 }"
# That is 6 of each layer's 16 experts.
FEW_HOT_SLOTS = "experts = { slots = 5, sharing = 'layer', gpu_cache_mib = 1, gpu_min_tokens = 32 }"
# Software Vulkan takes a minute to compile the kernels of each.
ON_BOTH_HOSTS = pytest.mark.parametrize("driver", ["oldest-gpu", "conda-forge"], indirect=True)


@pytest.fixture(autouse=True)
def vulkan(monkeypatch):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")


@pytest.fixture
def driver(request, drivers):
    return drivers[getattr(request, "param", "conda-forge")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def logits(output):
    return np.frombuffer(output, np.float32).reshape(-1, VOCABULARY)


def alone(*command):
    """The logits of llama.cpp alone, with --cpu-moe."""
    driver, *rest = map(str, command)
    return logits(subprocess.run([driver, "-c", *rest], capture_output=True, check=True).stdout)


def errors(found, expected):
    """For each token: the difference of the logits, relative to their size."""
    return np.linalg.norm(logits(found) - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.fixture
def compare(launch):
    """Checks our logits against those of llama.cpp alone, and returns our run."""

    def run(*command, config=FEW_SLOTS, only_ours=(), tolerance=0.05):
        driver, *rest = command
        ours = launch(driver, *only_ours, *rest, config=config)
        assert ours.status == 0, ours.stderr[-3000:]
        found = errors(ours.stdout, alone(*command))
        print(f"errors: median {np.median(found):.4f}, largest {found.max():.4f}")
        # Rounding now and then makes a token choose another expert, so this is of the median.
        assert np.median(found) < tolerance
        return ours

    return run


@ON_BOTH_HOSTS
@pytest.mark.parametrize("build", [gpt_oss, deepseek2, mixed])
def test_a_prompt_is_computed_on_the_gpu_with_one_read_and_upload_for_each_expert(
    compare, driver, path, build
):
    run = compare(
        driver, "-g", "-p", PROMPT, "-n", 0, build().save(path), config=NO_HOT_SLOTS, tolerance=0.01
    )
    assert "the CPU takes over" not in run.stderr
    stats = run.stats
    assert stats["device_expert_pairs"] >= PROMPT_PAIRS
    assert stats["host_expert_pairs"] <= TOP_K
    assert stats["experts_read"] <= LAYERS * EXPERTS
    assert stats["expert_uploads"] == stats["expert_requests"] - stats["host_expert_pairs"]
    assert stats["expert_requests"] <= LAYERS * EXPERTS


def test_a_layer_on_the_cpu_sends_only_its_large_batches(compare, driver, path):
    stats = compare(driver, "-p", PROMPT, "-n", 0, qwen3().save(path)).stats
    assert (stats["device_expert_pairs"], stats["host_expert_pairs"]) == (PROMPT_PAIRS, TOP_K)


@ON_BOTH_HOSTS
def test_reading_and_uploading_overlap_with_computing(launch, driver, path, tmp_path):
    trace = tmp_path / "trace.json"
    command = [driver, "-g", "-p", PROMPT, "-n", 0, gpt_oss().save(path)]
    assert launch(*command, config=NO_HOT_SLOTS, flags=["--profile", trace]).status == 0
    events = json.loads(trace.read_text())["traceEvents"][1:]
    spans = {}
    for begin, end in zip(events[::2], events[1::2]):
        spans.setdefault(begin["name"], []).append((begin["ts"], end["ts"]))

    def share_during_computing(name):
        is_during = [
            any(a < end and start < b for a, b in spans["GPU"]) for start, end in spans[name]
        ]
        return np.mean(is_during)

    # A layer has four waves, and nothing is running during the first one's.
    assert share_during_computing("uploader") > 0.6
    assert share_during_computing("expert loads") > 0.3


@ON_BOTH_HOSTS
@pytest.mark.parametrize("build", [deepseek2, mixed])
def test_hot_experts_are_computed_on_the_gpu(compare, driver, path, build):
    run = compare(driver, "-g", "-p", 8, "-n", 40, build().save(path), config=FEW_HOT_SLOTS)
    assert "the CPU takes over" not in run.stderr
    device, host = run.stats["device_expert_pairs"], run.stats["host_expert_pairs"]
    assert device > (device + host) / 5
    assert host > 0


@ON_BOTH_HOSTS
def test_the_two_tiers_hold_different_experts(launch, driver, path):
    command = [driver, "-g", "-p", 64, "-n", 60, deepseek2().save(path)]
    # 11 on the host and 6 on the GPU are all 16.
    config = "experts = { slots = 11, sharing = 'layer', gpu_cache_mib = %d, gpu_min_tokens = 32 }"
    both, host_alone = (launch(*command, config=config % mib).stats for mib in (1, 0))
    assert both["expert_misses"] <= 1.05 * LAYERS * EXPERTS < host_alone["expert_misses"]


def test_by_default_the_gpu_holds_all_that_it_has_room_for(launch, driver, path):
    command = list(map(str, [driver, "-g", "-p", 64, "-n", 30, qwen3().save(path)]))
    run = launch(*command, config="always = true")
    assert "has room for 100% of its layers' experts" in run.stderr
    assert run.stats["expert_uploads"] <= LAYERS * EXPERTS
    # So the results are nearly those of llama.cpp with the whole model there.
    whole = logits(subprocess.run(command, capture_output=True, check=True).stdout)
    assert np.median(errors(run.stdout, whole)) < 0.01


def test_results_do_not_depend_on_what_the_host_holds(launch, driver, path):
    command = [driver, "-g", "-p", 64, "-n", 40, gpt_oss().save(path)]
    configs = [FEW_HOT_SLOTS, FEW_HOT_SLOTS, FEW_HOT_SLOTS.replace("5", "16")]
    runs = [launch(*command, config=config) for config in configs]
    assert runs[0].stats["device_expert_pairs"] > 0
    assert len({(run.stdout, run.stats["device_expert_pairs"]) for run in runs}) == 1


def test_one_setting_keeps_the_experts_on_the_cpu(compare, driver, path):
    config = "experts = { slots = 5, cpu_only = true, gpu_min_tokens = 32 }"
    stats = compare(driver, "-g", "-p", 64, qwen3().save(path), config=config).stats
    assert (stats["device_expert_pairs"], stats["expert_uploads"]) == (0, 0)


def test_a_router_on_the_gpu_gives_guesses(launch, driver, granite):
    config = "experts = { slots = 8, sharing = 'pool', cpu_only = true }"
    stats = launch(driver, "-g", "-p", 1, "-n", 3, granite("Q4_K_M"), config=config).stats
    assert stats["expert_hints_used"] > 0


@ON_BOTH_HOSTS
def test_an_integrated_gpu_uses_the_slots_in_place(launch, driver, path):
    command = ["-g", "-p", 64, "-n", 4, gpt_oss().save(path)]
    copied = launch(driver, *command, config=FEW_HOT_SLOTS.replace("mib = 1", "mib = 0"))
    in_place = launch(driver, "-o", "integrated", *command)
    assert in_place.stats["device_expert_pairs"] == copied.stats["device_expert_pairs"] > 0
    assert (in_place.stats["expert_uploads"], in_place.stdout) == (0, copied.stdout)


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ("lacking", "it lacks MUL_MAT"),
        ("lossy", "its results in a trial are not the CPU's"),
        *((count, "it has no room") for count in ("0", "1", "2", "4")),
    ],
)
def test_the_cpu_takes_over_what_a_gpu_cannot_do(compare, driver, path, odd, cause):
    run = compare(
        driver,
        "-g",
        "-p",
        64,
        "-n",
        12,
        qwen3().save(path),
        config=FEW_HOT_SLOTS,
        only_ours=["-o", odd],
    )
    assert run.stderr.count(cause) == 1


@pytest.mark.parametrize("checks", [3, 30])
def test_an_aborted_prompt_leaves_no_stale_slot(compare, driver, path, checks):
    command = [driver, "-g", "-p", 64, "-n", 12, qwen3().save(path)]
    compare(*command, config=FEW_HOT_SLOTS, only_ours=["-a", checks])


def test_two_contexts_share_the_hot_experts(compare, driver, path):
    run = compare(
        driver, "-g", "-x", 2, "-p", 64, "-n", 12, qwen3().save(path), config=FEW_HOT_SLOTS
    )
    assert run.stats["device_expert_pairs"] > 2 * (LAYERS - 1) * 64 * TOP_K
