"""`understage llama` around stand-in programs. test_programs.py has the real ones."""

import json
import os
import signal
import subprocess
import sys

import pytest

# It does what the plug-in does when it is loaded.
PRELUDE = """
import json, os, signal, sys
def report(**fields):
    path = os.environ["UNDERSTAGE_REPORT"]
    with open(path, "r+") as file:
        json.dump({"stats": {"reads": 7}, "refusal": None, "has_served": True, **fields}, file)
        print(file=file)
"""


@pytest.fixture
def start(binary, tmp_path):
    plugin = tmp_path / "plugin.so"
    plugin.touch()

    def popen(script, *arguments, options=(), **variables):
        program = tmp_path / "program.py"
        program.write_text(PRELUDE + script)
        command = [binary, "llama", *options, "--", sys.executable, program]
        return subprocess.Popen(
            [*command, *arguments],
            env={**os.environ, "UNDERSTAGE_PLUGIN": str(plugin), **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return popen


@pytest.fixture
def run(start):
    def finish(*arguments, **options):
        child = start(*arguments, **options)
        return *child.communicate(timeout=60), child.returncode

    return finish


def test_arguments_output_and_status_pass_through(run, tmp_path):
    arguments = ["-p", "--mlock", "$HOME; `id` *", "--memory", "--", ""]
    stats = tmp_path / "stats.json"
    script = "report(); print(json.dumps(sys.argv[1:])); sys.exit(3)"
    stdout, _, status = run(script, *arguments, options=["--stats", stats])
    assert (json.loads(stdout), status) == (arguments, 3)
    assert json.loads(stats.read_text()) == {"reads": 7}


def test_what_is_set_gives_way_to_the_user(run):
    def environment(*arguments, **variables):
        script = "report(); print(json.dumps(dict(os.environ)))"
        return json.loads(run(script, *arguments, options=["--memory", "2GiB"], **variables)[0])

    plain = environment("-ngl", "0")
    assert plain["UNDERSTAGE_MEMORY"] == str(2 << 30)
    assert (plain["LLAMA_ARG_CTX_SIZE"], plain["LLAMA_ARG_CACHE_RAM"]) == ("4096", "0")
    assert "LLAMA_ARG_CPU_MOE" not in plain
    assert environment("-ngl", "99")["LLAMA_ARG_CPU_MOE"] == "1"
    given = environment(
        *["--ctx_size", "9", "-cram", "64", "-ngl", "99"], LLAMA_ARG_OVERRIDE_TENSOR="a=CPU"
    )
    assert not {"LLAMA_ARG_CTX_SIZE", "LLAMA_ARG_CACHE_RAM", "LLAMA_ARG_CPU_MOE"} & given.keys()
    assert given["UNDERSTAGE_RESERVED"] == str(64 << 20)
    projector = environment("--mmproj", sys.executable)
    assert projector["UNDERSTAGE_RESERVED"] == str(os.path.getsize(sys.executable))
    assert given["LLAMA_ARG_OVERRIDE_TENSOR"].endswith("=Understage,a=CPU")


@pytest.mark.parametrize(
    "flags",
    [
        "--no-mmap",
        "--no_mmap",
        "--mlock",
        "-dio",
        "--direct-io",
        "--check-tensors",
        "--load-mode mmap+mlock",
        "-lzm on",
        "-cram -1",
    ],
)
def test_flags_that_defeat_it_are_refused(run, flags):
    stdout, stderr, status = run("print('started')", *flags.split(), "-m", "model.gguf")
    assert (stdout, status) == ("", 1)
    assert flags.split()[0].replace("_", "-") in stderr


def test_so_are_their_variables(run):
    assert "LLAMA_ARG_MLOCK reads every expert" in run("", LLAMA_ARG_MLOCK="1")[1]
    assert "LLAMA_ARG_MMAP" in run("", LLAMA_ARG_MMAP="0")[1]
    assert run("report()", "--load-mode", "mmap", "--mmap", LLAMA_ARG_MLOCK="0")[2] == 0


def test_a_program_that_does_not_load_the_plugin_fails(run):
    for script, expected in [("", 1), ("sys.exit(5)", 5)]:
        _, stderr, status = run(script)
        assert status == expected
        assert "did not load the plug-in" in stderr


def test_a_refusal_stops_a_program_that_would_stay_up(run):
    _, stderr, status = run("report(refusal='too little', has_served=False); signal.pause()")
    assert status == 1
    assert "error: too little" in stderr


def test_a_missing_plugin_or_program_is_named(run, binary, tmp_path):
    assert "bindings/ggml/install" in run("", UNDERSTAGE_PLUGIN=str(tmp_path / "none.so"))[1]
    environment = {**os.environ, "UNDERSTAGE_PLUGIN": sys.executable}
    command = [binary, "llama", "--", "no-such-program"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "cannot run no-such-program" in result.stderr


def test_the_statistics_never_replace_the_model(run, tmp_path):
    model = tmp_path / "model.gguf"
    model.write_text("weights")
    assert "would replace" in run("report()", "-m", model, options=["--stats", model])[1]
    assert model.read_text() == "weights"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signals_are_passed_on(start, number):
    blocking = f"signal.pthread_sigmask(signal.SIG_BLOCK, [{number:d}])"
    waiting = f"sys.exit(signal.sigwait([{number:d}]))"
    child = start(f"{blocking}; report(); print(flush=True); {waiting}")
    child.stdout.readline()
    child.send_signal(number)
    child.communicate(timeout=60)
    assert child.returncode == number


def test_it_dies_with_the_program_and_the_program_with_it(start, run):
    assert run("report(); os.kill(os.getpid(), signal.SIGTERM)")[2] == -signal.SIGTERM
    child = start("report(); print(flush=True); signal.pause()")
    child.stdout.readline()
    child.kill()
    # This ends only when the program has closed its output too.
    assert child.communicate(timeout=60)[0] == ""
