"""`understage doctor`, against what the kernel says."""

import os
import re
import subprocess

import pytest

import machine
from denials import report_without

NAMES = "io_uring direct_io file_system drive wake_up locked_memory huge_pages cgroup numa cuda"


def checks_of(report):
    assert [check["name"] for check in report["checks"]] == NAMES.split()
    assert all(check["fix"] for check in report["checks"] if check["status"] == "warning")
    return {check["name"]: check for check in report["checks"]}


@pytest.fixture
def model(cli):
    path = cli.scratch / "model.gguf"
    cli.succeed("synth", "deepseek", path, "--size=8MiB")
    return path


def engine_with(cli, model, config):
    tokens = cli.scratch / "tokens.txt"
    tokens.write_text("1 2 3")
    return cli.report("gather", model, "--tokens", tokens, "--config", config)["engine"]


def test_its_findings_are_the_kernels_and_its_configuration_serves(cli, model):
    report = cli.report("doctor", model, "--out", cli.out)
    facts = {name: check["facts"] for name, check in checks_of(report).items()}
    assert facts["io_uring"]["available"] == machine.has_io_uring()
    assert facts["cgroup"]["permitted_cores"] == len(os.sched_getaffinity(0))
    kind = subprocess.check_output(["df", "--output=fstype", model], text=True).split()[-1]
    assert facts["file_system"]["type"] == kind
    assert cli.out.read_text() == report["config"]
    engine = engine_with(cli, model, cli.out)
    assert facts["numa"]["engine_node"] == engine["numa_node"]
    assert facts["direct_io"]["available"] == engine["direct_io"]


def test_it_finds_the_alignment_and_times_the_drive(cli, model):
    if not cli.direct_io:
        pytest.skip("this file system has no direct I/O")
    report = cli.report("doctor", model, "--out", cli.out)
    facts = {name: check["facts"] for name, check in checks_of(report).items()}
    assert min(facts["drive"]["read_p50_us"], facts["wake_up"]["idle_read_p50_us"]) > 0

    defaults = cli.scratch / "defaults.toml"
    defaults.write_text("")
    alignment = engine_with(cli, model, defaults)["alignment"]
    assert facts["direct_io"]["alignment"] == alignment
    # Whether it asks for larger reads depends on the rates that it has just measured.
    setting = re.search(r"^io\.min_read = (\d+)", report["config"], re.MULTILINE)
    min_read = int(setting[1]) if setting else 0
    assert engine_with(cli, model, cli.out)["alignment"] == max(alignment, min_read)


def test_a_folder_is_left_as_it_was(cli):
    text = cli.succeed("doctor", cli.out.parent)
    assert list(cli.out.parent.iterdir()) == []
    assert [name for name in NAMES.split() if name not in text] == []
    assert "# Fitted by" in text


@pytest.mark.parametrize(("size", "why"), [(0, "4 MiB"), (100, "4 MiB"), (64 << 20, "sparse")])
def test_a_file_that_cannot_show_the_drive_gets_no_figures(cli, size, why):
    path = cli.scratch / "file"
    path.write_bytes(b"x" * 100)
    os.truncate(path, size)
    drive = checks_of(cli.report("doctor", path))["drive"]
    assert (drive["status"], drive["facts"]) == ("note", {})
    assert why in drive["summary"]


@pytest.mark.parametrize(
    ("missing", "key", "value"),
    [("io_uring", "reader", "pread"), ("direct_io", "direct_io", False)],
)
def test_what_is_missing_is_warned_of_and_configured_around(cli, model, missing, key, value):
    check = checks_of(report_without(missing, cli, "doctor", model, "--out", cli.out))[missing]
    assert (check["status"], check["facts"]) == ("warning", {"available": False})
    assert engine_with(cli, model, cli.out)[key] == value


def test_a_gpu_is_found_and_left_to_the_engine(cuda_cli, model):
    assert (
        checks_of(cuda_cli.report("doctor", model, "--out", cuda_cli.out))["cuda"]["status"] == "ok"
    )
    lines = cuda_cli.out.read_text().splitlines()
    assert all(line.startswith(("#", "io.")) for line in lines), lines


def test_bad_paths_are_named(cli, model):
    assert "absent" in cli.refusal("doctor", cli.scratch / "absent", "--out", cli.out)
    assert "/dev/null" in cli.refusal("doctor", "/dev/null")
    assert "would replace" in cli.refusal("doctor", model, "--out", model)
