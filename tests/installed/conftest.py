"""tools/test-wheels builds the wheels, and names their folder in the environment."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# All that a new user is taken to have. Rust is not among it.
PROGRAMS = ["bash", "cat", "seq", "true"]


@pytest.fixture(scope="session")
def wheels():
    """By processor."""
    paths = Path(os.environ["UNDERSTAGE_WHEELS"]).glob("*.whl")
    return {path.stem.partition("manylinux_2_28_")[2]: path for path in paths}


@pytest.fixture(scope="session")
def environment(wheels):
    """The variables of a shell that has a fresh virtual environment, with the x86-64 wheel."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        programs = Path(folder) / "bin"
        for name in PROGRAMS:
            (programs / name).symlink_to(shutil.which(name))
        variables = {"PATH": str(programs), "HOME": folder}
        pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
        subprocess.run([*pip, "install", "--no-index", wheels["x86_64"]], check=True, env=variables)
        yield variables


@pytest.fixture
def shell(environment, tmp_path):
    """Runs a script in an empty folder, and checks its exit status."""

    def run(script, status=0):
        result = subprocess.run(
            ["bash", "-e", "-c", script],
            cwd=tmp_path,
            # /tmp is often in memory, and has no direct I/O.
            env={**environment, "TMPDIR": str(tmp_path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert result.returncode == status, script + result.stderr
        return result

    return run
