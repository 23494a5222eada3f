"""The options and fixtures that every suite has. pytest.ini loads this as a plug-in."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import machine
from bundled import ROOT
from qwen_files import Qwen

pytest.register_assert_rewrite("cli")

from cli import Cli  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked full")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("needs --full")


@pytest.fixture(scope="session")
def binary():
    path = Path(os.environ.get("UNDERSTAGE", ROOT / "target/release/understage")).resolve()
    if not path.is_file():
        pytest.fail(f"{path} is missing: run `cargo build --release`, or set UNDERSTAGE")
    return path


@pytest.fixture(scope="session")
def direct_io(tmp_path_factory):
    return machine.has_direct_io(tmp_path_factory.mktemp("probe"))


@pytest.fixture
def cli(binary, direct_io, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("cli")
    yield Cli(binary, scratch, direct_io)
    shutil.rmtree(scratch)


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run([ROOT / "tests/fake_cuda/build", folder], check=True)
    return folder


@pytest.fixture
def cuda_cli(cli, fake_driver):
    """The command line on a CUDA driver that completes late and out of order."""
    cli.environment["LD_LIBRARY_PATH"] = str(fake_driver)
    cli.device = "cuda"
    return cli


@pytest.fixture(params=["cli", "cuda_cli"], ids=["host", "cuda"])
def any_cli(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["inline", "fused", "staged"])
def pipeline(request):
    return ROOT / "pipelines" / f"{request.param}.toml"


@pytest.fixture(params=["io_uring", "pread"])
def reader(request):
    if request.param == "io_uring" and not machine.has_io_uring():
        pytest.skip("this kernel lacks or denies io_uring")
    return request.param


@pytest.fixture(params=machine.DECODER_FLAGS)
def decoder(request):
    if not machine.has_decoder(request.param):
        pytest.skip(f"this CPU lacks {request.param}")
    return request.param


@pytest.fixture(scope="session")
def qwen():
    return Qwen.random(ple_layer_ids=[2, 4])


@pytest.fixture(scope="session")
def qwen_folder(qwen, tmp_path_factory):
    return qwen.save(tmp_path_factory.mktemp("qwen"), files=2)


@pytest.fixture(scope="session")
def large_table(binary, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    subprocess.run([binary, "synth", "qwen", folder], check=True, capture_output=True)
    return folder


@pytest.fixture
def run_python():
    """Runs a child interpreter, and returns its output."""

    def run(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
