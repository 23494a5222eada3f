"""tools/test-llama installs the hosts, and names them in the environment."""

import importlib.util
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

# Fewer than a prompt needs, and barely more than a token does.
FEW_SLOTS = "experts = { slots = 5, sharing = 'layer' }"


@dataclass
class Run:
    stdout: bytes
    stderr: str
    status: int
    stats: dict


@pytest.fixture(scope="session")
def binary():
    """The command that the wheel carries, which has the plug-in beside it."""
    return Path(importlib.util.find_spec("understage").origin).with_name("_bin") / "understage"


@pytest.fixture(scope="session")
def programs():
    """The folder of conda-forge's llama-server and its siblings."""
    return Path(os.environ["LLAMA_PREFIX"]) / "bin"


@pytest.fixture(scope="session")
def granite():
    return lambda name: Path(os.environ["GRANITE_FOLDER"]) / f"granite-{name}.gguf"


@pytest.fixture(scope="session")
def drivers(programs, tmp_path_factory):
    """logits.c, built against each host."""
    package = Path(importlib.util.find_spec("llama_cpp").origin).parent
    oldest_gpu = Path(os.environ["OLDEST_GPU_HOST"])
    hosts = {
        "conda-forge": (programs.parent / "include", programs.parent / "lib"),
        "oldest-gpu": (oldest_gpu / "include", oldest_gpu / "lib"),
        "llama-cpp-python": (package.parent / "include", package / "lib"),
    }
    folder = tmp_path_factory.mktemp("drivers")
    for name, (headers, libraries) in hosts.items():
        source = Path(__file__).with_name("logits.c")
        flags = [f"-I{headers}", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-pthread", "-w"]
        command = ["cc", source, "-o", folder / name, *flags, "-lllama", "-lggml", "-lggml-base"]
        subprocess.run(command, check=True)
    return {name: folder / name for name in hosts}


@pytest.fixture(params=["conda-forge", "llama-cpp-python"])
def driver(request, drivers):
    return drivers[request.param]


@pytest.fixture
def launcher(binary, tmp_path):
    """Gives the start of a command line, and the path of its statistics."""

    def arguments(config=FEW_SLOTS, memory=None, flags=()):
        (tmp_path / "config.toml").write_text(config)
        stats = tmp_path / "stats.json"
        stats.unlink(missing_ok=True)
        options = ["--config", tmp_path / "config.toml", "--stats", stats, *flags]
        return [binary, "llama", *options, *(["--memory", memory] if memory else []), "--"], stats

    return arguments


@pytest.fixture
def launch(launcher):
    def run(*command, env=None, **settings):
        start, stats = launcher(**settings)
        result = subprocess.run(
            list(map(str, [*start, *command])),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=900,
            env={**os.environ, **(env or {})},
        )
        totals = json.loads(stats.read_text()) if stats.exists() else {}
        return Run(result.stdout, result.stderr.decode(errors="replace"), result.returncode, totals)

    return run


@pytest.fixture
def compare(launch):
    """Checks that a driver gives the same logits with us as alone, and returns our run."""

    def run(*command, **settings):
        stock = subprocess.run(list(map(str, command)), capture_output=True, timeout=900)
        assert stock.returncode == 0, stock.stderr.decode(errors="replace")[-3000:]
        expected = np.frombuffer(stock.stdout, np.float32)
        assert np.isfinite(expected).all()
        assert len(np.unique(expected)) > 100
        ours = launch(*command, **settings)
        assert ours.status == 0, ours.stderr[-3000:]
        np.testing.assert_array_equal(np.frombuffer(ours.stdout, np.float32), expected)
        assert ours.stats["bytes_read"] > 0, "nothing was served"
        return ours

    return run
