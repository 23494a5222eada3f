"""One folder with tables of both families is served, or refused when it is opened."""

import json

import numpy as np
import pytest

from cli import assert_same
from engram_files import Official
from qwen_files import Qwen, save_folder

TOKENS = [5, 13, 200, 7, 7, 120, 31]
MASK = [1, 1, 1, 0, 1, 1, 1]


def save_both(folder, **differences):
    """Qwen's table hashes like Engram's but for the `differences`. Its rows are narrower."""
    engram = Official.random()
    alike = {"ngram_size": 4, "vocab_size": len(engram.model.token_map), "hidden_size": 24 * 32}
    qwen = Qwen.random(fp8=False, ple_layer_ids=[3], **{**alike, **differences})
    config = {"model_type": "both", **qwen.config, **engram.config}
    save_folder(folder, config, {**qwen.tensors(), **engram.tensors})
    (folder / "tokenizer.json").write_text(json.dumps(engram.tokenizer))
    return qwen, engram.model


@pytest.mark.parametrize(
    ("differences", "phrase"),
    [
        ({"ngram_size": 3}, "expected 16 heads, n-grams of up to 3"),
        ({"heads_per_ngram": 4}, "expected 12 heads, n-grams of up to 4"),
        ({"ngram_size": 3, "heads_per_ngram": 12}, "expected 24 heads, n-grams of up to 3"),
        ({"vocab_size": 1000}, "and 1000 token ids like the table of layer 2"),
    ],
)
def test_tables_that_hash_differently_are_refused(cli, tmp_path, differences, phrase):
    save_both(tmp_path, **differences)
    message = cli.refusal(*cli.gather_arguments(tmp_path, TOKENS))
    assert "the table of layer 1 has 24 heads" in message
    assert phrase in message


def test_tables_that_differ_only_in_their_rows_are_served(any_cli, tmp_path):
    models = save_both(tmp_path)
    rows, _ = any_cli.gather(tmp_path, TOKENS, MASK)
    lines = [model.expected(TOKENS, MASK).reshape(len(TOKENS), -1) for model in models]
    assert_same(rows, np.hstack(lines))


def test_tables_of_two_widths_are_no_numpy_array(cli, tmp_path):
    save_both(tmp_path)
    arguments = cli.gather_arguments(tmp_path, TOKENS, out=cli.out.with_suffix(".npy"))
    assert "differ in width" in cli.refusal(*arguments)
