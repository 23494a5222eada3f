"""conda-forge's programs, under the launcher."""

import json
import os
import re
import shutil
import subprocess
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import servers
from tiny_ggufs import gemma4, qwen3, qwen4exp

QUICK = ["-t", "2", "-c", "256", "--no-repack"]
QUESTIONS = {"The capital of France is": "Paris", "The capital of Italy is": "Rome"}


@contextmanager
def server(command, log):
    """Gives a function that completes a prompt."""
    with servers.server([*command, *QUICK], log) as running:
        yield lambda prompt: running.answer(prompt)["content"]


def test_a_server_answers_two_requests_at_once(launcher, programs, granite, tmp_path):
    start, stats = launcher(config="", memory="800MiB")
    command = [*start, programs / "llama-server", "-m", granite("Q8_0"), "--parallel", 2]
    with server(command, tmp_path / "log") as complete, ThreadPoolExecutor() as pool:
        for answer, expected in zip(pool.map(complete, QUESTIONS), QUESTIONS.values()):
            assert expected in answer
    assert json.loads(stats.read_text())["expert_evictions"] > 0


def test_a_server_fails_for_good_once_its_file_has_changed(launcher, programs, granite, tmp_path):
    model = shutil.copy(granite("Q4_K_M"), tmp_path / "model.gguf")
    prompt = next(iter(QUESTIONS))
    with server(
        [*launcher()[0], programs / "llama-server", "-m", model], tmp_path / "log"
    ) as complete:
        answer = complete(prompt)
        with open(model, "r+b") as file:
            subprocess.run(["touch", model], check=True)
            (tmp_path / "new").write_text("another file")
            os.rename(tmp_path / "new", model)
            assert complete(prompt) == answer
            # The file ends with the last layer's `up` experts, which only we read.
            os.pwrite(file.fileno(), bytes(1 << 20), file.seek(-(1 << 20), os.SEEK_END))
        for _ in range(3):
            with pytest.raises(urllib.error.HTTPError, match="500"):
                complete(prompt)
    assert re.search(r"error: .*model\.gguf: its mtime changed", (tmp_path / "log").read_text())


def test_a_half_downloaded_model_is_refused(launch, driver, tmp_path):
    model = qwen3().save(tmp_path / "model.gguf")
    size = model.stat().st_size
    os.truncate(model, size // 2)
    os.truncate(model, size)
    run = launch(driver, model)
    assert (run.status, run.stdout) == (1, b"")
    assert re.search(r"model\.gguf: .* has a hole .*understage verify", run.stderr.splitlines()[-1])


def test_a_launch_needs_no_temporary_folder(launch, driver, tmp_path):
    run = launch(driver, qwen3().save(tmp_path / "model.gguf"), env={"TMPDIR": "/proc/absent"})
    assert run.status == 0
    assert run.stats["bytes_read"] > 0


def test_a_draft_model_beside_the_main_one(launch, programs, granite):
    models = ["-m", granite("Q8_0"), "-md", granite("Q4_K_M"), "--spec-type", "draft-simple"]
    prompt = ["-p", "The capital of France is", "-n", 6, "--temp", 0]
    run = launch(
        programs / "llama-speculative-simple", *models, *QUICK, *prompt, memory="1200MiB", config=""
    )
    assert run.status == 0, run.stderr[-3000:]
    assert "Paris" in run.stdout.decode() + run.stderr
    assert run.stats["expert_evictions"] > 0


def test_too_little_memory_names_a_figure_that_works(launch, programs, granite):
    command = ["-m", granite("Q8_0"), *QUICK]
    refused = launch(programs / "llama-server", *command, "--port", 0, config="", memory="100MiB")
    assert refused.status == 1
    assert "too little memory" in refused.stderr.splitlines()[-1]

    command = [programs / "llama-completion", *command, "-no-cnv", "-p", "Hello", "-n", 1]
    refused = launch(*command, config="", memory="100MiB")
    [least] = re.findall(r"at least (\d+ MiB)", refused.stderr.splitlines()[-1])
    run = launch(*command, config="", memory=least)
    assert (run.status, run.stats["expert_evictions"] > 0) == (0, True), run.stderr[-3000:]


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K_M"])
def test_inspect_plans_about_the_launchers_slots(launch, binary, programs, granite, name):
    model = granite(name)
    command = [programs / "llama-completion", "-m", model, "--no-repack", "-no-cnv", "-p", "Hello"]
    run = launch(*command, "-n", 1, config="", memory="800MiB")
    [percent] = re.findall(r"(\d+)% of the experts are in memory", run.stderr)
    report = subprocess.check_output([binary, "inspect", model, "--memory", "800MiB", "--json"])
    planned = json.loads(report)["plan"]["experts"]["total_slots"]
    assert planned == pytest.approx(int(percent) / 100 * 24 * 32, rel=0.1)


def test_a_model_that_fits_is_left_to_llama_cpp(launch, driver, tmp_path):
    run = launch(driver, qwen3().save(tmp_path / "model.gguf"), config="", memory="1GiB")
    assert (run.status, run.stats["bytes_read"]) == (0, 0)
    assert "fit in memory" in run.stderr


def test_experts_that_fit_are_left_alone_beside_a_table_that_does_not(compare, drivers, tmp_path):
    model = qwen4exp()
    rows, kind = model.tensors["per_layer_token_embd.weight"]
    model.tensors["per_layer_token_embd.weight"] = np.tile(rows, (2000, 1)), kind
    path = model.save(tmp_path / "model.gguf")
    run = compare(drivers["llama-cpp-python"], path, config="", memory="200MiB")
    assert run.stats["expert_requests"] == 0


def test_a_model_with_nothing_to_serve_is_named(launch, driver, tmp_path):
    model = gemma4(has_experts=False).save(tmp_path / "model.gguf")
    run = launch(driver, model, config="rows.enabled = false")
    assert run.status == 0
    assert run.stderr.count("no experts or table to serve") == 1


def test_the_routing_can_be_recorded_for_estimate(launch, binary, driver, tmp_path):
    model = qwen3().save(tmp_path / "model.gguf")
    run = launch(driver, "-p", 1, model, config="experts = { slots = 5, record = 'trace' }")
    command = [binary, "estimate", model, "--memory", "1GiB", "--trace", tmp_path / "trace"]
    [size] = json.loads(subprocess.check_output([*command, "--json"]))["sizes"]
    assert size["requests"] == run.stats["expert_requests"] > 0
