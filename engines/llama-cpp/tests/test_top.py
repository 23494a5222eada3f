"""`understage top`, and the lines with which a run starts and ends."""

import json
import os
import platform
import pty
import re
import select
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from servers import server
from tiny_ggufs import gemma4, qwen3

QUICK = ["-t", "2", "-c", "256", "--no-repack"]
PROMPT = list(range(5, 45))
SLOW_BUILD = "this llama.cpp was built without"
PRELUDE = """
import itertools, os, sys, time
import llama_cpp, understage
understage.llama_cpp.enable(always=True, config={"experts": {"slots": 5}})
model = llama_cpp.Llama(sys.argv[1], n_ctx=256, verbose=False)
def generate(count):
    list(itertools.islice(model.generate(list(range(5, 45)), temp=0), count))
def pause():
    print(flush=True)
    sys.stdin.readline()
"""


@pytest.fixture
def model(tmp_path):
    """Its name tells it from the models of other tests."""
    return qwen3().with_words().save(tmp_path / f"{os.urandom(6).hex()}.gguf")


@pytest.fixture
def top(binary):
    """Waits until the engines of a model meet a condition, and gives them."""

    def engines(model, condition):
        deadline = time.monotonic() + 60
        while True:
            report = json.loads(subprocess.check_output([binary, "top", "--once", "--json"]))
            found = [each for each in report["engines"] if each["model"] == model.name]
            if condition(found):
                return found
            assert time.monotonic() < deadline, found
            time.sleep(0.05)

    return engines


def have_generated(count):
    return lambda found: (
        [(e["state"], "generation" in e["work"]) for e in found] == [("idle", True)] * count
    )


@contextmanager
def script(text, model):
    """A Python program, once it has reached its first pause."""
    command = [sys.executable, "-c", PRELUDE + text, model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes) as child:
        try:
            assert child.stdout.readline() == b"\n"
            yield child
        finally:
            os.killpg(child.pid, signal.SIGKILL)


def page_of(pid):
    links = Path(f"/proc/{pid}/fd").iterdir()
    [page] = [link for link in links if "understage-status" in os.readlink(link)]
    return page


def test_it_follows_a_server_and_the_closing_line_agrees(top, binary, launcher, programs, model):
    (start, stats), log = launcher(), model.with_name("log")
    with server([*start, programs / "llama-server", "-m", model, *QUICK], log) as running:
        running.tokens(PROMPT)
        [first] = top(model, have_generated(1))
        running.tokens(PROMPT)
        asked = first["expert_requests"]
        [engine] = top(
            model, lambda all: have_generated(1)(all) and all[0]["expert_requests"] > asked
        )
        text = subprocess.check_output([binary, "top", "--once"], text=True)
        assert stat.S_IMODE(page_of(engine["pid"]).stat().st_mode) == 0o600
    assert top(model, lambda found: not found) == []

    totals = json.loads(stats.read_text())
    assert totals.keys() <= engine.keys()
    for key in ("expert_requests", "expert_misses", "host_expert_pairs"):
        assert engine[key] == totals[key] > 0
    works = [phase["total"] for phase in engine["work"].values()]
    assert sum(work["expert_requests"] for work in works) == totals["expert_requests"]
    # The first of the six new tokens comes from the prompt.
    for phase, tokens in (("prompts", len(PROMPT)), ("generation", 5)):
        before = first["work"][phase]["total"]["tokens"]
        assert engine["work"][phase]["total"]["tokens"] - before == tokens

    [share] = re.findall(
        rf"serving {model.name}: (\d+% of the experts are in memory \(.*?\))", log.read_text()
    )
    assert f"{model.name} (llama.cpp, process {engine['pid']}): idle\n  {share}\n" in text
    assert engine["total_slots"] > 0
    assert "generation is limited by" in engine["verdict"]
    assert f"\n  {engine['verdict']}\n" in text
    assert f"; {engine['verdict']}\n" in log.read_text()
    assert "\x1b" not in text
    warnings = re.findall(f"understage: (warning: {SLOW_BUILD}.*)", log.read_text())
    assert warnings == [f"warning: {each}" for each in engine["warnings"]]
    assert all(warning in text for warning in warnings)
    assert not re.search(r"understage: .*\bslots?\b", log.read_text())


def test_a_routers_models_are_shown_apart(top, launcher, programs, model):
    presets = model.with_name("models.ini")
    presets.write_text(f"[one]\nmodel = {model}\n[two]\nmodel = {model}\n")
    router = [*launcher()[0], programs / "llama-server", "--models-preset", presets, *QUICK]
    with server(router, model.with_name("log")) as running:
        running.tokens(PROMPT, model="one")
        running.tokens(PROMPT, model="two", n_predict=9)
        engines = top(model, have_generated(2))
    fewer, more = sorted(each["work"]["generation"]["total"]["tokens"] for each in engines)
    assert (more - fewer, len({each["pid"] for each in engines})) == (3, 2)


def test_a_gpus_share_and_work_are_the_engines(top, launcher, programs, model):
    """Mesa's software Vulkan stands in for a GPU."""
    start, stats = launcher("experts = { slots = 5, gpu_cache_mib = 1, gpu_min_tokens = 32 }")
    command = [*start, programs / "llama-server", "-m", model, "-ngl", 99, *QUICK]
    with server(command, model.with_name("log"), {"GGML_VK_VISIBLE_DEVICES": "0"}) as running:
        running.tokens(PROMPT)
        [engine] = top(model, have_generated(1))
    assert engine["device_expert_pairs"] == json.loads(stats.read_text())["device_expert_pairs"] > 0
    assert 0 < engine["device_expert_bytes"] <= min(1 << 20, engine["expert_bytes"])


def test_a_forked_child_is_no_engine_and_a_killed_one_leaves_nothing(top, model):
    with script("generate(3)\nif os.fork() == 0: time.sleep(600)\npause()", model) as child:
        [engine] = top(model, have_generated(1))
        assert engine["pid"] == child.pid
        child.kill()
        child.wait()
        assert top(model, lambda _: True) == []


def test_an_idle_model_wakes_no_thread_for_it(top, model):
    with script("generate(3)\npause()", model) as child:
        [engine] = top(model, have_generated(1))
        time.sleep(1)
        [later] = top(model, have_generated(1))
    assert (later["written_at"], later["work"]) == (engine["written_at"], engine["work"])
    assert later["pid"] == child.pid


def test_a_stopped_process_is_not_said_to_be_working(top, model):
    with script("print(flush=True)\nwhile True: generate(100)", model) as child:
        while True:
            top(model, lambda found: found[0]["state"] == "working")
            child.send_signal(signal.SIGSTOP)
            [engine] = top(model, lambda found: found[0]["state"] != "working")
            if engine["state"] == "stopped":
                break
            # It was stopped between two requests.
            child.send_signal(signal.SIGCONT)


def test_a_name_cannot_reach_the_terminal_and_a_damaged_page_is_left_out(top, binary, model):
    odd = Path(shutil.copy(model, model.with_name(f"\x1b[2J\n{model.name}")))
    with script("pause()", odd) as child:
        [engine] = top(odd, len)
        assert (engine["state"], engine["verdict"]) == ("idle", None)
        text = subprocess.check_output([binary, "top", "--once"], text=True)
        assert f"\\u001b[2J\\n{model.name} (llama.cpp" in text
        with open(page_of(child.pid), "r+b", buffering=0) as page:
            for place, damage in ((40, b"\x1b\xff"), (8, b"\xff" * 8)):
                os.pwrite(page.fileno(), damage, place)
                assert top(odd, lambda _: True) == []


def test_a_model_with_only_a_table_is_followed(top, tmp_path):
    model = gemma4(has_experts=False).save(tmp_path / f"{os.urandom(6).hex()}.gguf")
    with script("generate(3)\npause()", model):
        [engine] = top(model, lambda found: found[0]["work"] and found[0]["state"] == "idle")
    assert (list(engine["work"]), engine["expert_bytes"]) == (["mixed"], 0)
    assert engine["verdict"].startswith("the model is limited by")


def test_it_refreshes_in_place_on_a_terminal(binary):
    ours, theirs = pty.openpty()
    with subprocess.Popen([binary, "top"], stdout=theirs, env={"TERM": "xterm"}) as child:
        seen = b""
        while seen.count(b"\x1b[H") < 2 and select.select([ours], [], [], 60)[0]:
            seen += os.read(ours, 1 << 16)
        child.kill()
    os.close(ours)
    os.close(theirs)
    _, frame, *later = seen.split(b"\x1b[H\x1b[J")
    assert later
    assert b"No model of yours is being served" in frame or b", process " in frame


@pytest.mark.parametrize("host", ["conda-forge", "llama-cpp-python"])
def test_a_build_without_vector_instructions_is_named_once(launch, drivers, model, host):
    """ggml's own function for the build's instructions is the oracle."""
    flag, function = {"x86_64": ("avx2", "avx2"), "aarch64": ("asimddp", "dotprod")}[
        platform.machine()
    ]
    linked = subprocess.check_output(["ldd", drivers[host]], text=True)
    [library] = set(re.findall(r"=> (\S*libggml-cpu\S*)", linked))
    check = f"import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).ggml_cpu_has_{function}())"
    is_built_in = int(subprocess.check_output([sys.executable, "-c", check, library]))
    is_unused = flag in Path("/proc/cpuinfo").read_text().split() and not is_built_in
    run = launch(drivers[host], model)
    assert (run.status, run.stderr.count(SLOW_BUILD)) == (0, is_unused)
