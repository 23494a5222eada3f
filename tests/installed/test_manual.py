"""The manual's commands and settings, as a new user would run them."""

import re

import pytest

from bundled import ROOT
from manual import PAGES, RELEASED, blocks

# Its commands are the benchmarks, which need a checkout.
FOR_DEVELOPERS = {"docs/performance.md"}
# A block that has one of these is not run here. Each maps to what does run it.
ELSEWHERE = {
    "understage llama": "engines/llama-cpp/tests/test_manual.py",
    "-- llama-server": "engines/llama-cpp/tests/test_manual.py",
    "python -m understage.transformers": "engines/transformers/tests/test_manual.py",
    "vllm serve": "engines/vllm/tests, as far as loading",
    "sglang serve": "engines/sglang/tests, as far as loading",
    "pip install": "bindings/python/tests/test_install.py",
    "cargo add": "tools/test-package",
    "cargo run": "the same demo, from docs/reference.md",
    "cargo test": "tools/test",
    "tools/test": "it is what runs this",
    "tools/build-wheels": "tools/test-wheels",
    "bindings/c/install": "tools/test-c",
    "cc main.c": "tools/test-c",
    "./deepseek": "tools/test-c",
    "./ggml_moe": "tools/test-c",
    "--device cuda": "tests/engine/cuda, on the fake driver",
    "/bench_": "nothing: it is a benchmark",
}
# What a released example has that no longer exists. The changelog must give its upgrade step.
CHANGED = [
    "tools/bench_llama.py",
    "tools/draw_llama_chart.py",
    "tools/bench_vllm.py",
    "tools/install-servers",
]


def scripts(page):
    return [each for each in blocks(page, "sh") if not any(key in each for key in ELSEWHERE)]


def distinct(examples_of):
    """The pages for users that have such examples. A released one only if it differs."""
    pages = [page for page in RELEASED + PAGES if page not in FOR_DEVELOPERS and examples_of(page)]
    return sorted({tuple(examples_of(page)): page for page in pages}.values())


def test_every_file_that_an_example_names_exists_or_has_its_upgrade_step():
    text = "".join(block for page in RELEASED for block in blocks(page, "sh"))
    named = set(re.findall(r"\b(?:tools|bindings)/[\w./-]+", text))
    assert {path for path in named if not (ROOT / path).exists()} == set(CHANGED)
    for path in CHANGED:
        assert path in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.parametrize("page", distinct(scripts))
def test_commands(shell, page):
    for script in scripts(page):
        shell(script)


@pytest.mark.parametrize("page", distinct(lambda page: blocks(page, "toml")))
def test_settings(shell, tmp_path, page):
    shell("understage synth deepseek model.gguf --size 8MiB")
    for text in blocks(page, "toml"):
        if "[[thread]]" in text:
            (tmp_path / "pipeline.toml").write_text(text)
            text = 'pipeline = "pipeline.toml"'
        (tmp_path / "config.toml").write_text(text)
        shell("understage inspect model.gguf --config config.toml")
