"""`load` takes a mirror."""

import importlib
import shutil

import pytest

import tiny_models
import understage
from test_transformers import assert_same_logits, load

pytestmark = pytest.mark.full


def test_a_mirror_shares_the_reads_and_changes_no_logit(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tiny_models.save(next(iter(tiny_models.FAMILIES)), tmp_path / "model")
    model = load(folder, mirror=shutil.copytree(folder, tmp_path / "copy"))
    assert_same_logits(importlib.import_module("torch"), model, load(folder))
    assert understage.transformers.engine_of(model).stats().mirror_bytes_read > 0
