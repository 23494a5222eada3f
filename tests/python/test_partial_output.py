"""Ctrl-C or a full disk leaves no partial output, and leaves an earlier result as it was."""

import resource
import signal

import numpy as np
import pytest

from cli import wait_until
from expert_files import save_trace

COMMANDS = ["gather", "replay", "synth qwen", "synth deepseek", "demo"]


def arguments(cli, command):
    """Each would write far more than a test waits for."""
    if command == "demo":
        return ["demo", "--dir", cli.out.parent]
    if command.startswith("synth"):
        return [*command.split(), cli.out, "--size", "1 GiB"]
    model = cli.scratch / "model.gguf"
    rng = np.random.default_rng(0)
    cli.succeed("synth", "deepseek", model, "--size=1MiB", "--sparse")
    if command == "gather":
        return cli.gather_arguments(model, rng.integers(0, 1000, 50_000), chunk=4, sparse=True)
    trace = save_trace(cli.scratch / "trace.jsonl", rng.integers(0, 8, (10_000, 2, 1)))
    return cli.replay_arguments(model, trace, slots=4, sparse=True)


@pytest.mark.parametrize(
    "signals",
    [[signal.SIGINT], [signal.SIGINT, signal.SIGINT, signal.SIGTERM], [signal.SIGHUP]],
    ids=["Ctrl-C", "repeated", "hang-up"],
)
@pytest.mark.parametrize("command", COMMANDS)
def test_interrupt(cli, command, signals):
    process = cli.start(*arguments(cli, command))
    wait_until(process, lambda: any(path != cli.out for path in cli.out.parent.iterdir()))
    for each in signals:
        process.send_signal(each)
    assert "interrupted" in process.communicate()[1]
    assert (process.returncode, list(cli.out.parent.iterdir())) == (1, [])


@pytest.mark.parametrize("command", COMMANDS)
def test_full_disk(cli, command):
    planned = arguments(cli, command)
    cli.limits = {resource.RLIMIT_FSIZE: 1 << 20}
    message = cli.refusal(*planned)
    assert "cannot write" in message
    assert "File too large" in message


@pytest.mark.parametrize("command", ["gather", "replay"])
def test_an_earlier_result_survives(cli, command):
    planned = arguments(cli, command)
    cli.out.write_text("earlier")
    cli.limits = {resource.RLIMIT_FSIZE: 1 << 20}
    assert cli.run(*planned).returncode == 1
    assert [path.read_text() for path in cli.out.parent.iterdir()] == ["earlier"]


def test_a_disk_that_fills_at_the_last_write(cli):
    model = arguments(cli, "gather")[1]
    to_full_disk = cli.gather_arguments(model, [1], out="/dev/full", sparse=True)
    assert "No space left" in cli.refusal(*to_full_disk)
    cli.limits = {resource.RLIMIT_FSIZE: 100}
    assert "File too large" in cli.refusal(*cli.gather_arguments(model, [1], sparse=True))
