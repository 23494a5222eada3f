"""The main job, after pip has built the package from its source, outside the checkout."""

import os
import subprocess
import sys
import tempfile
import zlib

import pytest

import bundled
from support import TOKENS

pytestmark = pytest.mark.full

JOB = f"""
import ctypes, sys, zlib, understage
assert understage.__file__.startswith(sys.prefix), understage.__file__
rows = understage.open(sys.argv[1]).gather({TOKENS.tolist()}, dtype="f32")
print(zlib.crc32(ctypes.string_at(rows.address, rows.nbytes)))
"""


def git_url():
    if not (bundled.ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=bundled.ROOT, text=True)
    return f"git+{bundled.ROOT.as_uri()}@{commit.strip()}"


def test_install(run_python, qwen, qwen_folder):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    # A debug build is quicker to make.
    environment["MATURIN_PEP517_ARGS"] = "--profile dev"
    with tempfile.TemporaryDirectory() as folder:
        python, outside = f"{folder}/venv/bin/python", {"cwd": folder, "env": environment}
        subprocess.run(
            [sys.executable, "-m", "venv", "--without-pip", "venv"], check=True, **outside
        )
        run_python("-m", "pip", "--python", python, "install", git_url(), **outside)
        output = subprocess.check_output([python, "-c", JOB, qwen_folder], **outside)
        # `true` is no llama.cpp, so this gets as far as finding the plug-in and running it.
        launch = [f"{folder}/venv/bin/understage", "llama", "--", "true"]
        complaint = subprocess.run(launch, capture_output=True, text=True, **outside).stderr
    assert "true ran no llama.cpp" in complaint
    assert int(output) == zlib.crc32(qwen.expected(TOKENS, dtype="f32").tobytes())
