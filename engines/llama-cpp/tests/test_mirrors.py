"""A copy of the model shares the reads, and the logits stay what they were."""

import os
import shutil

import pytest

from test_python import run
from tiny_ggufs import gemma4, gpt_oss, qwen3


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def mirror(tmp_path):
    folder = tmp_path / "other: drive"
    folder.mkdir()
    return folder


@pytest.fixture
def launcher(launcher, mirror):
    def arguments(**settings):
        start, stats = launcher(**settings)
        return [*start[:-1], "--mirror", os.path.relpath(mirror), "--"], stats

    return arguments


def test_some_shards_of_a_model_with_hashed_names(compare, drivers, tmp_path, mirror):
    first = gemma4().save(tmp_path / "model.gguf", split_max_tensors=7)
    for number, part in enumerate(sorted(tmp_path.glob("*.gguf"))):
        if number != 1:
            shutil.copy(part, mirror)
        part.symlink_to(part.rename(tmp_path / f"{number:064x}"))
    for is_first in (True, False):
        ours = compare(drivers["conda-forge"], first)
        assert 0 < ours.stats["mirror_bytes_read"] < ours.stats["bytes_read"]
        assert ("of mirrors with the model, once: 100%" in ours.stderr) == is_first


def test_the_mirror_of_another_model_is_only_a_warning(compare, drivers, tmp_path, mirror):
    paths = [build().save(tmp_path / f"{build.__name__}.gguf") for build in (gpt_oss, qwen3)]
    shutil.copy(paths[0], mirror)
    ours = compare(drivers["conda-forge"], *paths)
    assert ours.stats["mirror_bytes_read"] > 0
    assert f"is not used for {paths[1]}" in ours.stderr


def test_a_damaged_or_missing_mirror_is_refused(launch, drivers, tmp_path, mirror):
    path = qwen3().save(tmp_path / "model.gguf")
    damaged = bytearray(path.read_bytes())
    damaged[-100] ^= 1
    (mirror / "copy").write_bytes(damaged)
    ours = launch(drivers["conda-forge"], path)
    assert ours.status != 0
    assert f"it first differs from {path} at byte {len(damaged) - 100}" in ours.stderr
    shutil.rmtree(mirror)
    assert "cannot open the mirror" in launch(drivers["conda-forge"], path).stderr


@pytest.mark.parametrize("given", ["mirror=copy", "mirror=[copy]", "config={'mirror': [copy]}"])
def test_python(tmp_path, mirror, given):
    path = qwen3().save(tmp_path / "model.gguf")
    script = f"""
copy = {str(shutil.copy(path, mirror))!r}
understage.llama_cpp.enable(always=True, {given})
generate(llama_cpp.Llama(path, verbose=False), [5, 80, 9, 33], 4)
print(understage.llama_cpp.stats().mirror_bytes_read)
"""
    assert run(script, path) > 0
