"""The manual's examples for llama.cpp, with Granite as their model."""

import shlex
import subprocess
import sys

import pytest

import manual
from test_programs import server


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(granite, tmp_path, monkeypatch):
    (tmp_path / "model.gguf").symlink_to(granite("Q4_K_M"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", manual.commands("understage llama"))
def test_the_command(binary, programs, tmp_path, monkeypatch, command):
    monkeypatch.setenv("PATH", f"{binary.parent}:{programs}", prepend=":")
    with server(shlex.split(command), tmp_path / "log") as complete:
        assert "Paris" in complete("The capital of France is")


@pytest.mark.parametrize("examples", manual.editions("llama-cpp.md", "python"))
def test_the_python_example(examples):
    [example] = examples
    output = subprocess.check_output([sys.executable, "-c", example], text=True, timeout=900)
    assert "bytes_read" in output
