import os
import shutil
import subprocess
from pathlib import Path

import pytest

import machine
from bundled import ROOT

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
