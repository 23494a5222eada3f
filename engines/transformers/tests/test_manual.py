"""The manual's examples for transformers."""

import shlex

import pytest

import manual

pytestmark = pytest.mark.full


@pytest.mark.parametrize("examples", manual.editions("transformers.md", "python"))
def test_the_python_example(run_python, examples):
    [example] = examples
    assert "Paris" in run_python("-c", example)


@pytest.mark.parametrize("command", manual.commands("python -m"))
def test_the_chat_command(run_python, tmp_path, command):
    question = "In one word: what is the capital of France?\n"
    assert "Paris" in run_python(*shlex.split(command)[1:], input=question, cwd=tmp_path)
