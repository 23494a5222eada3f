"""A file that has its full size and not all its contents is served with a warning."""

import os

import pytest

from downloads import keep_a_fifth
from qwen_files import Qwen

WARNING = "model.gguf: it looks partly downloaded"


@pytest.fixture
def model(cli):
    path = cli.scratch / "model.gguf"
    cli.succeed("synth", "deepseek", path, "--size=8MiB")
    return path


@pytest.mark.parametrize("how", ["sparse", "reserved", "reserved and read"])
def test_every_command_warns_once(cli, model, how):
    keep_a_fifth(model, how)
    trace = cli.scratch / "trace.jsonl"
    trace.write_text('{"layers": 1, "experts": 32, "top_k": 1}\n[[3]]')
    commands = [cli.gather_arguments(model, [1, 2, 3]), cli.replay_arguments(model, trace, 8)]
    for command in [*commands, ["inspect", model]]:
        result = cli.run(*command)
        assert (result.returncode, result.stderr.count(WARNING)) == (0, 1), result.stderr
        report = cli.report(*command)
        assert WARNING in str(report.get("engine", report)["warnings"])
    [check] = [each for each in cli.report("doctor", model)["checks"] if each["name"] == "download"]
    assert check["status"] == "warning"
    assert WARNING in check["summary"]


def test_reserved_space_that_was_just_written_is_no_hole(cli, model):
    content = model.read_bytes()
    with open(model, "wb") as file:
        os.posix_fallocate(file.fileno(), 0, len(content))
        file.write(content)
    assert cli.report("inspect", model)["warnings"] == []


def test_holes_are_counted_across_many_extents(cli, model):
    piece = 64 << 10
    start = -(-model.stat().st_size // piece) * piece
    with open(model, "r+b") as file:
        os.pwrite(file.fileno(), b"x" * piece, start - piece)
        os.posix_fallocate(file.fileno(), start, 400 * piece)
        for index in range(1, 400, 2):
            os.pwrite(file.fileno(), b"x" * piece, start + index * piece)
        os.fsync(file.fileno())
    model.read_bytes()
    [warning] = cli.report("inspect", model)["warnings"]
    assert f"at least {200 * piece} of" in warning
    assert f"first at byte {start}" in warning


def test_many_files_get_a_few_lines(cli, tmp_path):
    folder = Qwen.random().save(tmp_path, files=11)
    for path in folder.glob("*.safetensors"):
        os.truncate(path, path.stat().st_size + (1 << 20))
    *named, rest = cli.report("inspect", folder)["warnings"]
    assert len(named) == 8
    assert all(".safetensors: it looks partly" in each for each in named)
    assert rest.startswith("3 more file(s)")


def test_a_sparse_synthetic_checkpoint_opens(cli):
    folder = cli.scratch / "qwen"
    cli.succeed("synth", "qwen", folder, "--size=published", "--sparse")
    assert "partly downloaded" in cli.report("inspect", folder)["warnings"][0]
