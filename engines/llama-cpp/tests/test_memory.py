"""The figure is a ceiling, and the slots give way."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from bundled import ROOT
from servers import server
from tiny_ggufs import large

sys.path.append(str(ROOT / "tools"))
from cgroups import cgroup

SHORT = ["-t", 1, "-c", 1024, "-np", 1, "-ub", 64]
NEIGHBOUR = """
import sys, time
held = [(b"x" * (4 << 20), time.sleep(0.02)) for _ in range(int(sys.argv[1]) // 4)]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = large().save(tmp_path_factory.mktemp("large") / "model.gguf")
    yield path
    path.unlink()


@pytest.fixture
def limit():
    with ExitStack() as made:

        def make(mib):
            try:
                return made.enter_context(cgroup(mib)).enter
            except OSError as error:
                pytest.skip(f"cannot make a cgroup: {error}")

        yield make


def settles(running, is_reached):
    deadline = time.monotonic() + 120
    while not is_reached(sum(running.mib("VmRSS"))):
        assert time.monotonic() < deadline, running.mib("VmRSS")
        time.sleep(0.1)


@pytest.mark.parametrize("flags", [[], ["--cache-ram", 100]], ids=str)
def test_checkpoints_and_saved_prompts_stay_within_the_figure(
    launcher, programs, model, tmp_path, flags
):
    start, _ = launcher(config="", memory="420MiB")
    with server(
        [*start, programs / "llama-server", "-m", model, *SHORT, *flags], tmp_path / "log"
    ) as running:
        settles(running, lambda mib: mib > 360)
        for subject in range(4):
            for tokens in (260, 330, 400):
                running.answer([10 + subject] * tokens, cache_prompt=True, n_predict=1)
        assert max(running.mib("VmHWM")) <= 420


def test_a_model_that_fits_only_without_its_context_is_served(launcher, programs, model, tmp_path):
    for tokens, is_served in (256, False), (12288, True):
        start, stats = launcher(config="", memory="800MiB")
        with server(
            [*start, programs / "llama-server", "-m", model, *SHORT, "-c", tokens], tmp_path / "log"
        ) as running:
            running.answer()
            assert max(running.mib("VmHWM")) <= 800
        assert (json.loads(stats.read_text())["bytes_read"] > 0) == is_served


def test_a_prompt_reads_each_expert_once_and_is_remembered(launcher, programs, tmp_path):
    model = large(heads=2).save(tmp_path / "model.gguf")
    start, stats = launcher(config="", memory="480MiB")
    prompt = [3 + position * 7 % 200 for position in range(1500)]
    with server(
        [*start, programs / "llama-server", "-m", model, "-np", 1, "--swa-full"], tmp_path / "log"
    ) as running:
        asked = [
            running.answer(each, cache_prompt=True, n_predict=1)
            for each in (prompt, [9], [*prompt, 4])
        ]
    assert asked[0]["timings"]["prompt_n"] == 1500
    assert asked[2]["timings"]["prompt_n"] < 100
    assert json.loads(stats.read_text())["expert_requests"] < 4 * 256 + 100


def test_a_routers_models_share_the_figure(launcher, programs, model, tmp_path):
    (tmp_path / "models.ini").write_text(f"[one]\nmodel = {model}\n[two]\nmodel = {model}\n")
    start, _ = launcher(config="always = true", memory="800MiB")
    router = [programs / "llama-server", "--models-preset", tmp_path / "models.ini", *SHORT]
    with server([*start, *router], tmp_path / "log") as running:
        assert running.tokens(model="one") == running.tokens(model="two")
        settles(running, lambda mib: 720 < mib <= 800)
        *_, smaller, larger = sorted(running.mib("VmRSS"))
        assert larger - smaller < 100


def test_a_neighbour_gets_memory_and_the_slots_come_back(
    launcher, programs, model, tmp_path, limit
):
    enter = limit(480)
    command = [*launcher(config="")[0], programs / "llama-server", "-m", model, *SHORT]
    with server(command, tmp_path / "log", preexec_fn=enter) as running:
        tokens = running.tokens()
        for _ in range(2):
            settles(running, lambda mib: mib > 320)
            subprocess.run([sys.executable, "-c", NEIGHBOUR, "200"], preexec_fn=enter, check=True)
            assert running.tokens() == tokens


def test_a_second_launcher_finds_room(binary, programs, model, tmp_path, limit):
    enter = limit(640)
    command = [binary, "llama", "--always", "--", programs / "llama-server", "-m", model, *SHORT]
    with server(command, tmp_path / "first", preexec_fn=enter) as first:
        settles(first, lambda mib: mib > 420)
        with server(command, tmp_path / "second", preexec_fn=enter) as second:
            assert first.tokens() == second.tokens()


def test_dense_weights_that_may_not_be_locked_are_copied(launcher, programs, granite, tmp_path):
    ordinary = ["prlimit", "--memlock=8388608", "setpriv", "--bounding-set=-ipc_lock"]
    command = [programs / "llama-server", "-m", granite("Q8_0"), *SHORT]
    with server(
        [*ordinary, *launcher(config="experts.slots = 8")[0], *command], tmp_path / "log"
    ) as running:
        assert "Paris" in running.answer("The capital of France is", n_predict=2)["content"]
        # Those are 131 MiB, and the slots 320.
        assert max(running.mib("RssAnon")) > 440 > 10 > max(running.mib("VmLck"))
