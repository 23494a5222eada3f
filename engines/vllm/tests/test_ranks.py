"""Two ranks over gloo, with tensor and expert parallelism."""

import gc
import logging
from pathlib import Path

import pytest
from vllm.distributed import destroy_model_parallel

import host
import test_engram
import test_experts
import test_qwen
import understage
from checkpoints import QWEN_FORMS

TWO = "--tensor-parallel-size 2"
BOTH = f"{TWO} --enable-expert-parallel"
# Without a cache, the bytes that an engine fetches are those of the rows that it was asked for.
NO_CACHE = {"config": {"rows": {"cache_mib": 0}}}
LEFT_AT_EXIT = []


def on_each_rank(rank, rendezvous, qwen_folders, engram_folder, granite_folder):
    """It checks its own results, and returns what it fetched."""
    host.join_group(host.configure(granite_folder, BOTH), rendezvous, rank)
    fetched = {}
    for form in (*QWEN_FORMS, "odd"):
        served = host.load(host.configure(qwen_folders[form], BOTH, **NO_CACHE))
        stock = test_qwen.load_stock(qwen_folders[form], BOTH)
        test_qwen.assert_same_steps(test_qwen.run_steps(served), test_qwen.run_steps(stock))
        fetched[form] = served.tables.stats().useful_bytes

    engram = test_engram.load(engram_folder, TWO, **NO_CACHE)
    test_engram.check_rows(engram, engram_folder)
    fetched["engram"] = engram.tables.stats().useful_bytes

    granite = host.load(host.configure(granite_folder, BOTH, slots=3))
    test_experts.check_granite(granite, granite_folder, layers=(0, 2))
    assert granite.experts.stats().expert_evictions > 0
    own = set(range(6 * rank, 6 * rank + 6))
    assert set(granite.experts.resident(0)) <= own
    # However much memory there is, a rank has no use for more slots than it has experts.
    roomy = host.load(host.configure(granite_folder, BOTH, memory="1GiB"))
    assert {pool.slots for pool in roomy.experts.info.slot_pools} == {6}

    cache = {"disk_cache": f"{rendezvous}.cache", "disk_cache_size": "2MiB"}
    assert host.load(host.configure(qwen_folders["fp8"], BOTH, **cache)).tables.info.warnings == ()
    assert Path(f"{rendezvous}.cache.rank{rank}").exists()
    # Each rank has 12 of Engram's heads, which is one n-gram's and half of another's.
    cache["disk_cache"] += "-engram"
    for is_filled in (False, True):
        cached = test_engram.load(engram_folder, TWO, **cache)
        test_engram.check_rows(cached, engram_folder)
        assert not is_filled or cached.tables.stats().rows_from_disk_cache > 0
        cached.tables.close()

    with pytest.raises(understage.UnsupportedError, match="without --enable-expert-parallel"):
        host.load(host.configure(granite_folder, TWO))

    # A worker still has its model when it exits, and only then gives its totals.
    gc.collect()
    LEFT_AT_EXIT.extend([granite, roomy, engram, served])
    logging.getLogger("vllm.understage").addHandler(logging.FileHandler(f"{rendezvous}.log{rank}"))
    destroy_model_parallel()
    return fetched


def test_two_ranks(ranks, qwen_folders, engram_folders, granite_folder, tmp_path):
    engram = engram_folders["fp8"]
    first, second = ranks.run(
        on_each_rank, tmp_path / "group", qwen_folders, engram, granite_folder
    )

    assert (tmp_path / "group.log1").read_text().count("stalled for") >= 4

    # Together they fetch what one rank does alone, so no row has two readers.
    for form in ("fp8", "odd", "engram"):
        if form == "engram":
            alone = test_engram.load(engram, **NO_CACHE)
            test_engram.check_rows(alone, engram)
        else:
            alone = host.load(host.configure(qwen_folders[form], **NO_CACHE))
            test_qwen.run_steps(alone)
        assert min(first[form], second[form]) > 0
        assert first[form] + second[form] == alone.tables.stats().useful_bytes
