"""`understage bench -- llama-server ...`: one server, with and without Understage."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from test_hosts import PREFIXES
from tiny_ggufs import gpt_oss

SMALL = ["--prompt-tokens", 40]


def tiny():
    return gpt_oss().with_words()


@pytest.fixture
def model(tmp_path):
    return tiny().save(tmp_path / "model.gguf")


@pytest.fixture
def start(binary, programs, model, tmp_path):
    """Starts the command. Afterwards it must have left no process and no file behind."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    def run(*options, server=programs / "llama-server", flags=(), env=None):
        words = [binary, "bench", *options, "--", server, "-m", model, "-c", 256, "-t", 1, *flags]
        return subprocess.Popen(
            list(map(str, words)),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, "TMPDIR": str(scratch), **(env or {})},
        )

    yield run
    assert processes_naming(tmp_path) == []
    assert list(scratch.iterdir()) == []


@pytest.fixture
def bench(start):
    def run(*options, status=0, **settings):
        child = start(*options, **settings)
        report, errors = child.communicate(timeout=600)
        assert child.returncode == status, report + errors
        return (json.loads(report) if "--json" in options else report), errors

    return run


@pytest.fixture
def script(programs, tmp_path):
    """A script that starts llama-server, with a line that runs first on one side."""

    def write(alone=":", served=":"):
        path = tmp_path / "start-server"
        path.write_text(f"""#!/bin/sh
            case "$*" in *--list-devices*) exit ;; esac
            if [ -z "$UNDERSTAGE_BOARD" ]; then {alone}; else {served}; fi
            '{programs}/llama-server' "$@"
        """)
        path.chmod(0o755)
        return path

    return write


def processes_naming(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if f"{folder}/".encode() in (words := path.read_bytes()):
                found.append(words)
    return found


@pytest.mark.parametrize("prefix", PREFIXES, ids=lambda prefix: prefix.name)
def test_it_keeps_to_its_own_server_and_the_report_is_safe_to_share(bench, prefix, model):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        flags = ["--host", model.with_name("a.sock"), "--port", port, "--api-prefix", "/private"]
        flags += ["--api-key", "secret", "--no-repack"]
        env = dict.fromkeys(["http_proxy", "ALL_PROXY"], f"http://127.0.0.1:{port}")
        env |= {"no_proxy": "", "NO_PROXY": "", "LLAMA_ARG_PORT": str(port)}
        options = ["--always", "--memory", "1GiB"]
        report, _ = bench(*options, server=prefix / "bin/llama-server", flags=flags, env=env)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert report.startswith("model.gguf (")
    assert "A prompt of 168 tokens" in report, "it is cut to the context"
    assert re.search(r"^Times as fast +[\d.]+ +[\d.]+$", report, re.MULTILINE)
    assert "The results are identical, over 32 tokens." in report
    assert "not like for like: Understage was held to 1.0 GiB" in report
    assert not re.search(r"secret|private|127\.0|(^|[ (])/", report)


def test_rounds_start_cold_and_take_the_configuration(bench, model, tmp_path):
    (tmp_path / "config.toml").write_text("experts = { slots = 5, sharing = 'layer' }")
    result, errors = bench(*SMALL, "--json", "--rounds", 2, "--config", tmp_path / "config.toml")
    assert "round 2 of 2: alone" in errors
    assert result["stats"]["expert_evictions"] > 0
    assert result["check"]["tokens"] == 64
    assert result["alone"]["disk_bytes"] > 0.9 * model.stat().st_size
    assert min(result["ratios"].values()) > 0
    assert (result["prompt_tokens"], result["notes"]) == (40, [])
    assert str(tmp_path) not in json.dumps(result)


def test_it_says_that_a_model_which_fits_was_left_alone(bench):
    report, _ = bench(*SMALL)
    assert "Understage left the model alone" in report


def test_a_gpu_is_named_and_its_rounding_passes(bench):
    env = {"GGML_VK_VISIBLE_DEVICES": "0"}
    flags = ["-fa", "off", "-fit", "off", "--no-warmup"]
    report, _ = bench("--prompt-tokens", 1, "--always", flags=flags, env=env)
    assert "of memory; Vulkan0: llvmpipe" in report
    assert re.search("The results (are identical|agree within rounding)", report)
    assert re.search(r"a GPU did \d+% of their work", report)


def test_one_wrong_tensor_is_caught(bench, script, tmp_path):
    wrong = tiny()
    wrong.tensors["blk.1.ffn_up_exps.weight"] = wrong.tensors["blk.2.ffn_up_exps.weight"]
    path = wrong.save(tmp_path / "wrong.gguf")
    server = script(alone=f"set -- \"$@\" -m '{path}'")
    report, errors = bench(*SMALL, "--always", server=server, status=1)
    assert "THE RESULTS DISAGREE" in report
    assert "differ by more than rounding" in errors


def test_a_server_that_is_killed_alone_is_a_result(bench, script):
    server = script(alone="cat /proc/$$/oom_score_adj; kill -9 $$")
    report, errors = bench(*SMALL, "--always", "--rounds", 2, server=server)
    assert "Alone, the server was killed, most likely for lack of memory" in report
    assert "were not checked" in report
    assert re.search(r"^With Understage +\d", report, re.MULTILINE)
    assert errors.count("\n1000\n") == 1, "it is the kernel's first choice, and is tried once"


def test_the_time_limit_ends_a_server(bench, script):
    _, errors = bench("--time-limit", 1, server=script(served="sleep 600"), status=1)
    assert "with Understage: the server reached the --time-limit of 1 s while loading" in errors


def test_a_command_that_fails_is_an_error_with_its_own_words(bench):
    report, errors = bench(flags=["--no-such-flag"], status=1)
    assert (report, "invalid argument: --no-such-flag" in errors) == ("", True)


def test_the_memory_figure_reaches_the_server(bench):
    _, errors = bench("--memory", "1MiB", status=1)
    assert "1.0 MiB" in errors


def test_ctrl_c_ends_all_that_was_started(start, script, tmp_path):
    mark = tmp_path / "started"
    child = start(server=script(served=f"touch '{mark}'; tail -f '{mark}'"))
    while not mark.exists():
        assert child.poll() is None, child.stderr.read()
        time.sleep(0.02)
    child.send_signal(signal.SIGINT)
    report, errors = child.communicate(timeout=60)
    assert (child.returncode, report, "interrupted" in errors) == (1, "", True)


@pytest.mark.parametrize(
    "words", [["--always"], ["--time-limit", "5"], ["--fio", "--", "llama-server"]], ids=str
)
def test_the_flags_of_the_two_forms_do_not_mix(binary, words):
    result = subprocess.run([binary, "bench", *words], capture_output=True, text=True, timeout=60)
    assert (result.returncode, "SERVER" in result.stderr) == (2, True), result.stderr
