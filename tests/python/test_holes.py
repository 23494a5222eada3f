"""A download that is unfinished, or has a part twice, is not served."""

import os
import subprocess

import pytest

from downloads import keep_a_fifth, sha256
from qwen_files import Qwen

WARNING = "model.gguf: it looks partly downloaded"


@pytest.fixture
def model(cli):
    path = cli.scratch / "model.gguf"
    cli.succeed("synth", "deepseek", path, "--size=8MiB")
    return path


def serving_commands(cli, model):
    trace = cli.scratch / "trace.jsonl"
    trace.write_text('{"layers": 1, "experts": 32, "top_k": 1}\n[[3]]')
    return [cli.gather_arguments(model, [1, 2, 3]), cli.replay_arguments(model, trace, 8)]


def assert_refused(cli, model, phrase):
    for command in serving_commands(cli, model):
        result = cli.run(*command)
        assert result.returncode == 1
        assert f"{model}: " in result.stderr
        assert phrase in result.stderr
        assert "understage verify" in result.stderr


def assert_verdict(cli, model, verdict):
    result = cli.run("verify", model)
    assert (result.returncode, result.stdout.split()[0]) == (1, verdict)


def test_a_download_that_repeated_a_part(cli, model):
    content = model.read_bytes()
    model.write_bytes(content[: 6 << 20] + content[1 << 20 :])
    assert_verdict(cli, model, "damaged")
    assert_refused(cli, model, f"its last tensor ends at byte {len(content)}")


def test_zeros_after_the_last_tensor_are_padding(cli, model):
    model.write_bytes(model.read_bytes() + bytes(5000))
    assert "not compared" in cli.succeed("verify", model)
    cli.succeed(*serving_commands(cli, model)[0])


def test_a_download_that_aria2_has_not_finished(cli, model):
    model.with_suffix(".gguf.aria2").touch()
    assert_verdict(cli, model, "damaged")
    assert_refused(cli, model, "model.gguf.aria2")


def test_a_digest_under_the_files_earlier_name_is_compared(cli, model):
    model.with_suffix(".gguf.sha256").write_text(f"{'0' * 64}  Publisher-Q2.gguf\n")
    assert_verdict(cli, model, "mismatch")


def test_real_zeros_in_holes_are_served_if_the_digest_matches(cli, model):
    content = model.read_bytes()
    dense = model.with_name("dense")
    dense.write_bytes(content[: 2 << 20] + bytes(len(content) - (2 << 20)))
    subprocess.run(["cp", "--sparse=always", dense, model], check=True)
    record = model.with_suffix(".gguf.sha256")
    record.write_text("0" * 64)
    assert_refused(cli, model, "has a hole")
    record.write_text(sha256(dense))
    for command in serving_commands(cli, model):
        assert WARNING not in str(cli.report(*command)["engine"]["warnings"])


@pytest.mark.parametrize("how", ["sparse", "reserved", "reserved and read"])
def test_holes_are_refused_where_they_would_be_served(cli, model, how):
    keep_a_fifth(model, how)
    assert_refused(cli, model, f"{WARNING}: tensor blk.")
    config = cli.scratch / "sparse.toml"
    config.write_text("io.check_download = false")
    commands = [[*command, "--config", config] for command in serving_commands(cli, model)]
    for command in [*commands, ["inspect", model], ["estimate", model, "--memory=64MiB"]]:
        result = cli.run(*command)
        assert (result.returncode, result.stderr.count(WARNING)) == (0, 1), result.stderr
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
