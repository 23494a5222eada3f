"""`understage llama` around stand-in programs. test_programs.py has the real ones."""

import functools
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
    # A process's page has 32 bytes of numbers, and then its report.
    with open(os.environ["UNDERSTAGE_BOARD"], "ab") as file:
        line = json.dumps({"stats": {"reads": 7}, "refusal": None, **fields})
        file.write((bytes(32) + line.encode() + b"\\n").ljust(8192))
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
            start_new_session=True,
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
    script = "report(); report(); print(json.dumps(sys.argv[1:])); sys.exit(3)"
    stdout, _, status = run(script, *arguments, options=["--stats", stats])
    assert (json.loads(stdout), status) == (arguments, 3)
    assert json.loads(stats.read_text())["reads"] == 14


def test_only_the_plugin_and_its_settings_are_added_to_the_environment(run, tmp_path):
    script = "report(); print(json.dumps(dict(os.environ)))"
    users = {"LD_PRELOAD": "libm.so.6", "GGML_BACKEND_PATH": "theirs"}
    found = json.loads(run(script, options=["--memory", "2GiB", "--always"], **users)[0])
    assert found["LD_PRELOAD"] == f"libm.so.6:{tmp_path}/plugin.so"
    assert (found["UNDERSTAGE_MEMORY"], found["UNDERSTAGE_ALWAYS"]) == (str(2 << 30), "1")
    assert found["GGML_BACKEND_PATH"] == "theirs"
    assert not [name for name in found if name.startswith("LLAMA_ARG")]


def test_a_program_that_does_not_load_the_plugin_fails(run):
    for script, expected in [("", 1), ("sys.exit(5)", 5)]:
        _, stderr, status = run(script)
        assert status == expected
        assert "nothing was served" in stderr


def test_a_refusal_is_the_last_word_only_of_a_program_that_fails(run):
    _, stderr, status = run("report(refusal='too little'); os.abort()")
    assert (status, stderr.splitlines()[-1]) == (1, "error: too little")
    assert run("report(); report(refusal='too little')")[2] == 0


def test_a_program_with_the_c_library_linked_in_is_refused(binary, tmp_path):
    source = b'int puts(const char *); int main(void) { return puts("llama_init_from_model"); }'
    subprocess.run(
        ["cc", "-static", "-xc", "-", "-o", tmp_path / "llama"], input=source, check=True
    )
    result = subprocess.run(
        [binary, "llama", "--", tmp_path / "llama"], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, "without -static" in result.stderr) == (1, "", True)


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


def test_a_signal_to_the_whole_group_arrives_once(start):
    script = """
awaited = [signal.SIGTERM, signal.SIGUSR1]
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
report()
print(flush=True)
while (sender := signal.sigwaitinfo(awaited)).si_signo == signal.SIGTERM:
    print(sender.si_pid, flush=True)
print("left:", list(signal.sigpending()))
"""
    child = start(script)
    child.stdout.readline()
    os.killpg(child.pid, signal.SIGTERM)
    assert child.stdout.readline() == f"{os.getpid()}\n"
    child.send_signal(signal.SIGUSR1)
    assert child.communicate(timeout=60)[0] == "left: []\n"


def test_it_ends_under_a_parent_that_ignores_its_children(binary):
    command = [binary, "llama", "--", "sh", "-c", "exit 5"]
    ignore = functools.partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
    assert subprocess.run(command, preexec_fn=ignore, timeout=60).returncode == 5


def test_it_dies_with_the_program_and_the_program_with_it(start, run):
    assert run("report(); os.kill(os.getpid(), signal.SIGTERM)")[2] == -signal.SIGTERM
    child = start("report(); print(flush=True); signal.pause()")
    child.stdout.readline()
    child.kill()
    # This ends only when the program has closed its output too.
    assert child.communicate(timeout=60)[0] == ""
