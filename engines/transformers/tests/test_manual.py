"""The manual's examples for transformers."""

import shlex

import pytest

import manual

pytestmark = pytest.mark.full


def test_transformers_example(run_python):
    [example] = manual.blocks("docs/transformers.md", "python")
    assert "Paris" in run_python("-c", example)


def test_the_chat_command(run_python, tmp_path):
    [command] = {line for page in manual.PAGES for line in manual.commands(page, "python -m")}
    question = "In one word: what is the capital of France?\n"
    assert "Paris" in run_python(*shlex.split(command)[1:], input=question, cwd=tmp_path)
