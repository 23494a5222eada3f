"""The keyword `mirror`."""

import shutil

import numpy as np
import pytest

import understage
from support import TOKENS, assert_bits


def test_a_mirror_is_compared_once_and_shares_the_reads(qwen_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    copy = shutil.copytree(qwen_folder, tmp_path / "copy")
    expected = np.asarray(understage.open(qwen_folder).gather(TOKENS, dtype="f32")).view(np.uint32)
    forms = [{"mirror": copy}, {"mirror": [str(copy)]}, {"config": {"mirror": (copy,)}}]
    calls = []
    for settings in forms:
        calls.clear()
        engine = understage.open(qwen_folder, progress=lambda *call: calls.append(call), **settings)
        assert bool(calls) == (settings is forms[0])
        assert_bits(engine.gather(TOKENS, dtype="f32"), expected)
        assert {path.parent for path in engine.info.mirrors} == {copy}
        assert engine.stats().mirror_bytes_read > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"config": {"mirror": 3}}, "expected a path, or a list of paths"),
        ({"config": {"mirror": ""}}, "mirror has an empty path"),
        ({"mirror": ["a"] * 1025}, "mirror has 1025 paths, expected at most 1024"),
    ],
)
def test_a_wrong_setting_is_refused(qwen_folder, settings, message):
    with pytest.raises(understage.ConfigError, match=message):
        understage.open(qwen_folder, **settings)
