"""The manual's examples for llama.cpp, with Granite as their model."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import manual
from test_programs import server
from tiny_ggufs import qwen3


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(binary, programs, granite, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{binary.parent}:{programs}", prepend=":")
    (tmp_path / "model.gguf").symlink_to(granite("Q4_K_M"))
    monkeypatch.chdir(tmp_path)


LAUNCHES = manual.commands("understage llama")
SCORES = [command for command in LAUNCHES if "llama-perplexity" in command]


@pytest.mark.parametrize("command", [command for command in LAUNCHES if command not in SCORES])
def test_the_command(tmp_path, command):
    with server(shlex.split(command), tmp_path / "log") as complete:
        assert "Paris" in complete("The capital of France is")


@pytest.mark.parametrize("examples", manual.editions("llama-cpp.md", "python"))
def test_the_python_example(examples):
    [example] = examples
    output = subprocess.check_output([sys.executable, "-c", example], text=True, timeout=900)
    assert "bytes_read" in output


def test_the_commands_that_measure(tmp_path):
    """Granite would take minutes over these."""
    (tmp_path / "model.gguf").unlink()
    qwen3().with_words().save(tmp_path / "model.gguf")
    (tmp_path / "text.txt").write_text(Path(__file__).read_text()[:600])
    [comparison] = [each for each in manual.commands("understage bench") if "llama-server" in each]
    scores = sorted(SCORES, key=lambda command: command.endswith("--kl-divergence"))
    *_, score, report = (
        subprocess.check_output(shlex.split(command), text=True, timeout=900)
        for command in [*scores, comparison]
    )
    assert "KLD" in score
    assert "identical" in report
