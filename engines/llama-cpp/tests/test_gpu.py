"""Where weights go when there is a GPU. Mesa's software Vulkan stands in for one, with 2 GiB."""

import re
import subprocess

import pytest

from tiny_ggufs import qwen3


@pytest.fixture(autouse=True)
def vulkan(monkeypatch):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")


@pytest.fixture
def command(programs, granite):
    options = ["-c", 256, "-no-cnv", "-p", "Hello", "-n", 1, "--no-warmup", "-v"]
    return [programs / "llama-completion", "-m", granite("Q4_K_M"), *options]


def placed(log):
    """The MiB of weights in each kind of buffer. A rehearsal for --fit has none."""
    found = re.findall(r"(\S+) model buffer size = +([\d.]+) MiB", log)
    return {name: float(mib) for name, mib in found if float(mib)}


@pytest.mark.parametrize("flags", [[], ["-ncmoe", 4], ["-ngl", 99, "-sm", "tensor"]], ids=str)
def test_a_model_that_fits_with_the_gpu_is_placed_as_it_is_alone(launch, command, flags):
    arguments = list(map(str, [*command, *flags]))
    alone = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    run = launch(*arguments, config="", memory="800MiB")
    assert (run.status, run.stats["bytes_read"]) == (0, 0)
    on_gpu, expected = (
        {name: mib for name, mib in placed(log).items() if "CPU" not in name}
        for log in (run.stderr, alone.stderr.decode(errors="replace"))
    )
    assert on_gpu == expected
    assert sum(expected.values()) > 600


def test_what_fit_leaves_on_the_host_is_served(launch, command):
    run = launch(*command, "--fit-target", 1700, config="", memory="600MiB")
    assert run.stats["expert_misses"] > 0, run.stderr[-3000:]
    # The dense weights are 85 MiB.
    assert 150 < placed(run.stderr)["Vulkan0"] < 400


def test_llama_bench_is_served(launch, programs, tmp_path):
    model = qwen3().save(tmp_path / "model.gguf")
    run = launch(programs / "llama-bench", "-m", model, "-p", 8, "-n", 2, "-r", 1)
    assert (run.status, run.stats["expert_misses"] > 0, b"Vulkan" in run.stdout) == (0, True, True)


def test_the_plugin_is_not_taken_for_a_second_gpu(launch, command):
    run = launch(*command, "-ngl", 99, "-sm", "tensor", config="always = true")
    assert run.status == 0, run.stderr[-3000:]
    assert "from 1 devices" in run.stderr
