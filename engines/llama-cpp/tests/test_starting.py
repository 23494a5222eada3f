"""The ways in which people start llama-server: scripts, presets, a router, and Ollama."""

import json
import shutil
import sys
import time
import urllib.error

import numpy as np
import pytest

from servers import server
from tiny_ggufs import qwen3

QUICK = ["-t", 1, "--no-repack"]
THROUGH_A_SCRIPT = ["sh", "-c", '"$@"; exit $?', "script"]


@pytest.fixture
def model(tmp_path):
    return qwen3().with_words(context_length=65536).save(tmp_path / "model.gguf")


@pytest.fixture
def command(programs, model):
    return [programs / "llama-server", "-m", model, *QUICK]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def alone(command, log):
    with server([*command, "-c", 512], log) as running:
        return running.tokens()


def requests(stats):
    return json.loads(stats.read_text())["expert_requests"]


@pytest.mark.parametrize(
    ("before", "flags", "variables", "expected"),
    [
        ([], [], {}, 32768),
        (["taskset", "-c", "0"], [], {}, 32768),
        (["taskset", "-c", "0"], ["-c", 6144], {}, 6144),
        (["env", "LLAMA_ARG_CTX_SIZE=2048"], [], {}, 2048),
        ([], ["--fit-ctx", 49152], {"LLAMA_ARG_MLOCK": ""}, 49152),
        ([], ["-c", 0], {}, 65536),
    ],
)
def test_the_context_is_ours_unless_it_is_given(
    launcher, command, log, before, flags, variables, expected
):
    with server([*launcher()[0], *before, *command, "-np", 1, *flags], log, variables) as running:
        assert running.context() == expected


def test_a_renamed_server_is_known(launcher, programs, command, tmp_path, log):
    renamed = shutil.copy(command[0], tmp_path / ".llama-server-wrapped")
    variables = {"LD_LIBRARY_PATH": str(programs.parent / "lib")}
    with server([*launcher()[0], renamed, *command[1:], "-np", 1], log, variables) as running:
        assert running.context() == 32768


def test_a_model_that_fits_keeps_its_own_context(launcher, command, log):
    with server([*launcher(config="")[0], *command, "-np", 1], log) as running:
        assert running.context() == 65536


def test_always_serves_a_model_that_fits(binary, command, log, alone):
    with server([binary, "llama", "--always", "--", *command], log) as running:
        assert running.tokens() == alone
    assert "understage: serving" in log.read_text()


def test_perplexity_keeps_its_own_context(launch, programs, model, tmp_path):
    (tmp_path / "text").write_text("The tide came in at six, and the lamp was lit.\n" * 200)
    results = []
    for config in ("", "experts.slots = 5"):
        files = ["-f", tmp_path / "text", "--save-all-logits", tmp_path / "logits"]
        run = launch(
            programs / "llama-perplexity", "-m", model, *QUICK, "--chunks", 1, *files, config=config
        )
        assert (run.status, run.stats["expert_misses"] > 0) == (0, bool(config))
        results.append(np.fromfile(tmp_path / "logits", np.uint32))
    assert np.array_equal(*results)
    # The file starts with eight letters, and the tokens of a chunk.
    assert results[1][2] == 512


def test_as_ollama_starts_it(launcher, programs, command, log, alone):
    """Its own process has no llama.cpp. It names a backend of its own, and turns mmap off."""
    parent = """
import os, signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: None)
sys.exit(subprocess.call(sys.argv[2:], env={**os.environ, "GGML_BACKEND_PATH": sys.argv[1]}))
"""
    start, stats = launcher()
    backend = programs.parent / "lib/libggml-vulkan.so"
    with server(
        [*start, sys.executable, "-c", parent, backend, *command, "--no-mmap"], log
    ) as running:
        assert running.tokens() == alone
    assert requests(stats) > 0


def test_a_routers_models_fail_alone_and_add_up(launcher, programs, model, tmp_path, log, alone):
    presets = {"good": "no-mmap = true", "other": "mlock = true", "bad": "c = 4000000"}
    text = "".join(f"[{name}]\nmodel = {model}\n{line}\n" for name, line in presets.items())
    (tmp_path / "models.ini").write_text(text)
    start, stats = launcher(memory="1GiB")
    router = [programs / "llama-server", "--models-preset", tmp_path / "models.ini", *QUICK]
    with server([*start, *router], log) as running:
        assert running.tokens(model="good") == alone
        with pytest.raises(urllib.error.HTTPError):
            running.tokens(model="bad")
        assert running.tokens(model="other") == alone
    assert "too little memory" in log.read_text()
    with server([*start, programs / "llama-server", "-m", model, *QUICK], log) as running:
        both = requests(stats)
        running.tokens()
    assert both == 2 * requests(stats)


@pytest.mark.parametrize(
    ("memory", "flags", "cause"),
    [("24MiB", [], "too little memory"), ("900MiB", ["--cache-ram", 8192], "--cache-ram takes")],
)
def test_a_refusal_ends_a_server_behind_a_script(launch, command, memory, flags, cause):
    # This ends only when every process has closed its output.
    run = launch(*THROUGH_A_SCRIPT, *command, "--port", 0, *flags, memory=memory)
    assert run.status == 1
    assert cause in run.stderr.splitlines()[-1]


def test_it_wakes_from_a_sleep(launcher, command, log, alone):
    with server([*launcher()[0], *command, "--sleep-idle-seconds", 1], log) as running:
        assert running.tokens() == alone
        while not running.ask("props")["is_sleeping"]:
            time.sleep(0.2)
        assert running.tokens() == alone
    assert log.read_text().count("understage: serving") >= 2
