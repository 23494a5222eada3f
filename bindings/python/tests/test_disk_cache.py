"""The disk cache, from Python and from the command."""

import json
import subprocess

import numpy as np
import pytest

import understage
from support import TOKENS, assert_bits, run_in_fork

# In the two tables together.
ROWS_PER_TOKEN = 32


def test_what_the_command_fills_serves_python(qwen, qwen_folder, binary, tmp_path):
    (tmp_path / "tokens").write_text(json.dumps(TOKENS.tolist()))
    command = [binary, "gather", qwen_folder, "--tokens", "tokens", "--disk-cache", "cache"]

    def gather(*flags):
        result = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
        return json.loads(result.stdout) if result.returncode == 0 else result.stderr

    first = gather("--disk-cache-size", "32MiB", "--json")
    assert first["rows_from_disk_cache"] == 0 < first["disk_cache_bytes_written"]
    second = gather("--json")
    assert 0 < second["reads"] <= second["rows_from_disk_cache"] / 8
    assert "cache" in gather("--out", "cache")
    assert (tmp_path / "cache").stat().st_size <= 32 << 20

    with understage.open(qwen_folder, disk_cache=tmp_path / "cache") as engine:
        ids = np.asarray(engine.checkpoint.row_ids(TOKENS))
        assert_bits(engine.rows(ids, dtype="bf16"), qwen.expected(TOKENS)[:, 0])
        assert 0 < engine.stats().reads <= engine.stats().rows_from_disk_cache / 8


def test_an_engine_that_is_open_at_exit_is_flushed(run_python, qwen_folder, tmp_path):
    script = """
import sys, understage
engine = understage.open(sys.argv[1], disk_cache=sys.argv[2], disk_cache_size="8MiB")
engine.gather([1, 2, 3])
print(engine.stats().rows_from_disk_cache)
"""
    found = [int(run_python("-c", script, qwen_folder, tmp_path / "cache")) for _ in range(2)]
    assert found == [0, 3 * ROWS_PER_TOKEN]


def test_a_forked_child_leaves_the_parents_cache_alone(qwen, qwen_folder, tmp_path):
    settings = {"disk_cache": tmp_path / "cache", "disk_cache_size": 8 << 20}
    engines = [understage.open(qwen_folder, **settings)]
    engines[0].gather([1, 2, 3])

    def child():
        engines.pop().close()
        with understage.open(qwen_folder, **settings) as own:
            own.gather([4, 5, 6])

    run_in_fork(child)
    engines.pop().close()
    with understage.open(qwen_folder, **settings) as engine:
        for tokens in [1, 2, 3], [4, 5, 6]:
            assert_bits(engine.gather(tokens, dtype="bf16"), qwen.expected(tokens))
        assert engine.stats().rows_from_disk_cache == 6 * ROWS_PER_TOKEN


def test_a_wrong_size_is_refused_by_name(qwen_folder, tmp_path):
    with pytest.raises(understage.ConfigError, match="disk_cache_size is `lots`"):
        understage.open(qwen_folder, disk_cache=tmp_path / "cache", disk_cache_size="lots")
