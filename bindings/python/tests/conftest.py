import runpy
import subprocess
import sys

import pytest

import bundled

# --full and the machine's fixtures are those of the command line's tests. Their file has this
# one's name, so it cannot be imported.
_shared = runpy.run_path(str(bundled.ROOT / "tests/python/conftest.py"))
for _name in ("pytest_addoption", "pytest_runtest_setup", "binary", "direct_io", "fake_driver"):
    globals()[_name] = _shared[_name]

import expert_files  # noqa: E402
import understage  # noqa: E402
from engram_files import Engram  # noqa: E402
from qwen_files import Qwen  # noqa: E402
from support import SLOWLY  # noqa: E402


@pytest.fixture(scope="session")
def qwen():
    return Qwen.random(ple_layer_ids=[2, 4])


@pytest.fixture(scope="session")
def qwen_folder(qwen, tmp_path_factory):
    return qwen.save(tmp_path_factory.mktemp("qwen"), files=2)


@pytest.fixture(scope="session")
def engram():
    return Engram.random()


@pytest.fixture(scope="session")
def engram_file(engram, tmp_path_factory):
    return engram.save(tmp_path_factory.mktemp("engram") / "model.gguf")


@pytest.fixture(scope="session")
def experts_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("experts") / "model.gguf"
    expert_files.save_gguf(path, {1: expert_files.Q2, 3: expert_files.Q2})
    return path


@pytest.fixture(scope="session")
def banks(experts_file):
    """Layer to [expert, byte], as the gguf package reads them."""
    return expert_files.gguf_banks(experts_file)


@pytest.fixture(scope="session")
def large_table(binary, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    subprocess.run([binary, "synth", "qwen", folder], check=True, capture_output=True)
    return folder


@pytest.fixture(params=["fused", "inline"])
def slow(request, large_table):
    with understage.open(large_table, config=SLOWLY, pipeline=request.param) as engine:
        yield engine


@pytest.fixture
def run_python():
    """Runs a child interpreter, and returns its output."""

    def run(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
