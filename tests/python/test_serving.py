"""Backends, profiles and the expert store's options, from the command line."""

import json

import numpy as np
import pytest

import bundled
import expert_files
import reference
from cli import assert_same
from denials import DENIED_READ_BYTES, run_without
from engram_files import Official
from expert_files import EXPERTS, Q2, gguf_banks, random_routing, save_gguf, save_trace
from qwen_files import SMALL, Qwen


def write_config(cli, text):
    path = cli.scratch / "serving.toml"
    path.write_text(text if cli.direct_io else f'io.direct = "off"\n{text}')
    return path


def test_scales_that_lie_apart_are_held_when_the_budget_allows(cli, tmp_path):
    official = Official.random()
    folder = official.save(tmp_path)
    expected = official.model.expected([5])

    def gather(settings):
        config = write_config(cli, f"io.max_row_read = 512\nrows.cache_mib = 0\n{settings}")
        rows, report = cli.gather(folder, [5], config=config)
        assert_same(rows, expected)
        return report

    held = gather("")
    plan = cli.report("inspect", folder, "--config", cli.scratch / "serving.toml")["plan"]
    assert "resident scales" in json.dumps(plan)
    scales = sum(len(table) * 8 for table in official.model.tables.values())
    tight = gather(f"memory.host_budget = {held['engine']['host_bytes'] - scales}")
    assert 0 < held["reads"] <= 48
    assert held["reads"] < tight["reads"]


def test_a_pinned_table_joins_its_planes_and_shards(any_cli, tmp_path):
    config = write_config(any_cli, "memory.lock = false")
    official = Official.random()
    qwen = Qwen.random(split_ngram_parts=13)
    tokens = bundled.prose(200, 250)
    for model, folder in [
        (official.model, official.save(tmp_path / "engram")),
        (qwen, qwen.save(tmp_path / "qwen", files=3)),
    ]:
        rows, report = any_cli.gather(folder, tokens, backend="pinned", config=config)
        assert_same(rows, model.expected(tokens))
        assert (report["reads"], report["engine"]["backend"]) == (0, "pinned")


def test_a_blank_token_file_is_an_empty_sequence(cli, tmp_path):
    rows, report = cli.gather(Qwen.random().save(tmp_path), [])
    assert (rows.size, report["tokens"]) == (0, 0)


def test_a_profile_has_a_track_and_times_for_each_actor(cli, tmp_path, pipeline):
    tokens = bundled.prose(20, SMALL["vocab_size"])
    trace = tmp_path / "trace.json"
    folder = Qwen.random().save(tmp_path / "model")
    _, report = cli.gather(folder, tokens, chunk=1, pipeline=pipeline, profile=trace)
    stages = {stage["actor"]: stage for stage in report["stages"]}
    assert list(stages) == ["hasher", "deduper", "reader", "decoder"]
    assert stages["hasher"]["count"] == stages["decoder"]["count"] == 20
    assert all(
        0 < each["service"]["p50_us"] <= each["service"]["p99_us"] for each in stages.values()
    )

    events = json.loads(trace.read_text())["traceEvents"]
    begins, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "be")
    assert {event["name"] for event in begins.values()} == {"batches", *stages}
    assert all(event["ts"] <= ends[number]["ts"] for number, event in begins.items())
    assert {event["args"]["ticket"] for event in begins.values()} == set(range(1, 21))


@pytest.mark.parametrize("sharing", ["layer", "pool"])
def test_a_prefill_in_waves_and_then_decode(any_cli, tmp_path, sharing):
    [path] = save_gguf(tmp_path / "model.gguf", {0: Q2, 1: Q2})
    banks = gguf_banks(path)
    routing = random_routing(50, 2)
    trace = save_trace(tmp_path / "trace.jsonl", routing)
    served, _ = any_cli.replay(path, trace, 4, sharing=sharing, prefill=40)
    assert len(np.unique(routing[:40, 0])) == len(np.unique(routing[:40, 1])) == EXPERTS
    parts = [*banks.values(), expert_files.served(banks, routing[40:])]
    assert_same(served, np.concatenate([part.ravel() for part in parts]))


def test_the_default_policy_misses_less_than_lru_on_real_routing(cli, tmp_path):
    path = tmp_path / "model.gguf"
    cli.succeed("synth", "deepseek", path, "--size", "1MiB", "--expert-layers", 24, "--sparse")
    flags = ["--trace", bundled.GRANITE_TRACE, "--slots", 16, "--cache-mib", 64]
    config = write_config(cli, "io.check_download = false")
    report = cli.report("replay", path, *flags, "--config", config)
    assert report["misses"] < 0.95 * sum(reference.lru_misses(bundled.granite_routing(), 16))


@pytest.mark.parametrize("profile", [False, True])
def test_a_warning_during_a_run_is_printed_once(cli, tmp_path, profile):
    if not cli.direct_io:
        pytest.skip("this file system has no direct I/O")
    config = write_config(cli, f'io = {{ reader = "pread", min_read = {DENIED_READ_BYTES} }}')
    options = {"config": config, "profile": tmp_path / "trace.json" if profile else None}
    arguments = cli.gather_arguments(Qwen.random().save(tmp_path / "qwen"), [5], **options)
    result = run_without("some_reads", cli, *arguments)
    assert result.stderr.count("warning: a direct read of") == 1, result.stderr


def test_gather_counts_useful_bytes(cli, tmp_path):
    rows, report = cli.gather(Qwen.random().save(tmp_path), [5], dtype="raw")
    assert report["useful_bytes"] == rows.size <= report["bytes_read"]
    quiet = ("read_errors", "read_retries", "direct_io_fallbacks", "row_evictions")
    assert [report[key] for key in quiet] == [0] * len(quiet)
    assert report["row_stall_ns"] <= report["seconds"] * 1e9


def test_replay_counts_misses_by_layer_and_evictions(cli, tmp_path):
    [path] = save_gguf(tmp_path / "model.gguf", {1: Q2, 3: Q2})
    top_k = cli.report("inspect", path)["experts"][0]["top_k"] or 1
    steps = [[[expert], [0]] for expert in range(top_k + 2)]
    trace = tmp_path / "trace.json"
    trace.write_text(json.dumps([{"layers": 2, "experts": EXPERTS, "top_k": 1}, *steps]))
    _, report = cli.replay(path, trace, top_k)
    counts = [(each["layer"], each["requests"], each["misses"]) for each in report["layer_stats"]]
    assert counts == [(1, len(steps), len(steps)), (3, len(steps), 1)]
    assert report["expert_evictions"] == 2
    assert report["expert_stall_ns"] > 0


def test_a_path_may_start_in_the_home_folder(cli, tmp_path):
    cli.environment["HOME"] = str(tmp_path)
    folder, config = cli.scratch / "qwen", cli.scratch / "home.toml"
    cli.succeed("synth", "qwen", folder, "--size=4MiB")
    config.write_text('rows.disk_cache = "~/first"')
    for options in (["--config", config], ["--disk-cache=~/second"]):
        cli.succeed(*cli.gather_arguments(folder, [1, 2, 3]), *options, "--disk-cache-size=8MiB")
    assert (tmp_path / "first").is_file()
    assert (tmp_path / "second").is_file()
