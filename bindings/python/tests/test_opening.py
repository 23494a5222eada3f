"""Checkpoints, settings, and what an engine reports."""

import mmap
import shutil

import numpy as np
import pytest

import understage
from support import TOKENS, assert_bits


def test_description_of_tables(qwen, qwen_folder):
    checkpoint = understage.Checkpoint(qwen_folder)
    assert checkpoint.family == "qwen4_exp"
    assert checkpoint.tables == tuple(
        understage.Table(layer, len(rows), 16, 160, "e4m3", 1000, 2)
        for layer, rows in qwen.tables.items()
    )
    tensors = qwen.tensors()
    external = checkpoint.external_tensors()
    assert {each.name for each in external} == {name for name in tensors if ".shard_" in name}
    for each in external:
        stored = np.fromfile(each.path, np.uint8, each.nbytes, offset=each.offset)
        assert stored.tobytes() == tensors[each.name].tobytes()


def test_description_of_experts(experts_file, banks):
    first, second = understage.Checkpoint(experts_file).expert_banks
    assert (first.layer, second.layer, first.experts, first.top_k) == (1, 3, 11, 3)
    assert first.expert_bytes == banks[1].shape[1]
    down = understage.Plane("down", "blk.1.ffn_down_exps.weight", "Q2_K", (256, 256), 256 * 84)
    assert first.planes[2] == down


def test_keywords_override_a_file_or_a_mapping(experts_file, tmp_path):
    path = tmp_path / "config.toml"
    path.write_text('pipeline = "staged"\nio.reader = "pread"\nexperts = {slots=2, cache_mib=8}')
    mapping = {"pipeline": "staged", "io": {"reader": "pread"}, "experts": {"slots": 2}}
    for config in (path, mapping):
        engine = understage.open(experts_file, config=config)
        assert (engine.info.pipeline, engine.info.reader) == ("staged", "pread")
        assert engine.slot_arrays(1)["up"].shape[0] == 2
        engine = understage.open(experts_file, config=config, pipeline="inline", slots=5)
        assert (engine.info.pipeline, engine.info.reader) == ("inline", "pread")
        assert engine.slot_arrays(1)["up"].shape[0] == 5


def test_plan_is_what_opening_allocates(experts_file, banks):
    plan = understage.plan(experts_file, slots=3)
    assert (plan.slot_bytes, plan.refusal) == (2 * 3 * banks[1].shape[1], None)
    assert sum(plan.host.values()) == understage.open(experts_file, slots=3).info.host_bytes
    tight = {"memory": {"host_budget": "1 KiB"}}
    assert "1024 bytes" in understage.plan(experts_file, slots=3, config=tight).refusal


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"slot": 3}, TypeError, "unknown setting 'slot'"),
        ({"slots": -1}, understage.ConfigError, "slots is `-1`"),
        ({"slots": 0}, understage.ConfigError, "experts.slots is 0"),
        ({"policy": "lru"}, understage.ConfigError, "to serve experts, set memory"),
        ({"slots": 3, "policy": "best"}, understage.ConfigError, "experts.policy"),
        ({"slots": 11, "cache_mib": 1}, understage.CapacityError, "raise it to 2"),
        ({"device": "tpu"}, understage.ConfigError, "unknown device `tpu`"),
        ({"device": "cuda:99"}, understage.DeviceError, "(?i)cuda"),
        ({"config": {"io": {"raeder": 1}}}, understage.ConfigError, "unknown field `raeder`"),
        ({"config": "absent.toml"}, understage.ConfigError, "absent.toml"),
    ],
)
def test_wrong_settings(experts_file, settings, error, message):
    with pytest.raises(error, match=message):
        understage.open(experts_file, **settings)


def test_a_changed_file(qwen, tmp_path):
    engine = understage.open(qwen.save(tmp_path))
    engine.verify()
    next(tmp_path.glob("*.safetensors")).write_bytes(b"")
    for call in (engine.verify, engine.checkpoint.verify):
        with pytest.raises(understage.Error, match="safetensors"):
            call()
    # Either a read or the engine's own look at the file comes first.
    with pytest.raises((understage.ReadError, understage.CheckpointError)):
        engine.gather(TOKENS)


def test_progress_of_a_pinned_table_can_stop_it(qwen, qwen_folder):
    settings, reports = {"backend": "pinned", "config": {"memory": {"lock": False}}}, []
    engine = understage.open(qwen_folder, progress=lambda *each: reports.append(each), **settings)
    assert reports[-1][0] == reports[-1][1] > 0
    assert_bits(engine.gather(TOKENS, dtype="bf16"), qwen.expected(TOKENS))
    assert engine.stats().reads == 0
    with pytest.raises(ZeroDivisionError):
        understage.open(qwen_folder, progress=lambda done, _: done / 0, **settings)


def test_profile(qwen_folder):
    engine = understage.open(qwen_folder)
    engine.gather(TOKENS)
    reader = next(stage for stage in engine.profile() if stage.actor == "reader")
    assert reader.service.count > 0
    assert 0 < reader.service.p50 <= reader.service.p99


def test_statistics(qwen_folder, experts_file):
    engine = understage.open(qwen_folder)
    engine.gather(TOKENS)
    stats = engine.stats()
    assert 0 < stats.useful_bytes <= stats.bytes_read
    assert (stats.row_stall_ns > 0, stats.expert_stall_ns, engine.layer_stats()) == (True, 0, ())

    engine = understage.open(experts_file, slots=2)
    for layer, ids in [(1, [0, 1]), (1, [1, 2]), (3, [5])]:
        engine.acquire(layer, ids).release()
    assert engine.stats().expert_evictions == 1
    assert engine.layer_stats() == (
        understage.LayerStats(layer=1, chunk_experts=False, requests=4, misses=3),
        understage.LayerStats(layer=3, chunk_experts=False, requests=1, misses=1),
    )


def test_importing_needs_neither_numpy_nor_torch(run_python, qwen_folder):
    script = """
import sys, understage
assert understage.open(sys.argv[1]).gather([1, 2]).shape == (2, 2, 16, 160)
assert not {"numpy", "torch"} & sys.modules.keys()
"""
    run_python("-c", script, qwen_folder)


def test_an_edit_through_a_mapping_is_not_taken_for_a_touch(experts_file, tmp_path):
    path = shutil.copy(experts_file, tmp_path / "model.gguf")
    with understage.open(path, slots=4) as engine:
        path.chmod(0o600)
        with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            mapped[-1] ^= 1
        with pytest.raises(understage.CheckpointError, match="its mtime changed"):
            engine.acquire(1, [0])
