"""`understage bench` and its chart, at sizes that show consistency and say nothing of speed."""

import gzip
import json
import math
import mmap
import shutil
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import machine
from bundled import ROOT
from cli import TIMEOUT_SECONDS, Cli
from denials import report_without

TOKENS = 64
TINY = ["--size=4MiB", f"--tokens={TOKENS}"]
RIVALS = {"freetoken", "mmap", "pread"}
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def result(binary, direct_io, tmp_path_factory):
    """One run of everything."""
    if not (direct_io and machine.has_io_uring()):
        pytest.skip("needs direct I/O and io_uring")
    cli = Cli(binary, tmp_path_factory.mktemp("bench"), direct_io)
    # A small cache keeps each fresh engine cheap.
    config = cli.scratch / "config.toml"
    config.write_text("rows.cache_mib = 8")
    report = cli.report("bench", *TINY, "--dir", cli.out.parent, "--config", config)
    assert list(cli.out.parent.iterdir()) == [], "the tables were left behind"
    return report


def bench(cli, *flags):
    return ["bench", *TINY, "--dir", cli.scratch, *flags]


def test_engram_keeps_to_a_memory_figure(cli):
    flags = ["--family=engram", "--workload=decode", "--text=prose", "--baseline=none"]
    [family] = cli.report(*bench(cli, *flags, "--memory=64MiB"))["families"]
    assert 0 < family["cache_bytes"] < family["budget_bytes"] <= 64 << 20


def runs_of(family):
    return {(run["workload"], run["text"]): run for run in family["runs"]}


def test_every_side_runs_every_workload_and_the_ratios_follow(result):
    assert [family["family"] for family in result["families"]] == ["qwen", "engram"]
    for family in result["families"]:
        runs = runs_of(family)
        sizes = {"prefill": TOKENS, "decode": 1, "batch": 32}
        assert set(runs) == {(w, text) for w in sizes for text in ("prose", "code", "unique")}
        for (workload, _), run in runs.items():
            sides, ours = run["sides"], run["sides"]["understage"]
            assert (set(sides), run["request_tokens"]) == (RIVALS | {"understage"}, sizes[workload])
            assert all(s["tokens"] == TOKENS and s["p50_us"] <= s["p99_us"] for s in sides.values())
            for key, figure, power in [
                ("speedup", "tokens_per_second", 1),
                ("p50_speedup", "p50_us", -1),
                ("p99_speedup", "p99_us", -1),
            ]:
                ratios = {name: (ours[figure] / sides[name][figure]) ** power for name in RIVALS}
                assert run[key] == pytest.approx({**ratios, "best": min(ratios.values())})
        for workload in sizes:
            prose, code = (runs[workload, text]["speedup"] for text in ("prose", "code"))
            means = {name: math.sqrt(prose[name] * code[name]) for name in prose}
            assert family["means"][workload] == pytest.approx(means)


def test_each_side_reads_what_its_method_implies(result):
    tokens = gzip.decompress((ROOT / "assets/code.txt.gz").read_bytes()).split()[:TOKENS]
    padded = [None, None, *tokens]
    ngrams = {tuple(padded[at - n : at + 1]) for at in range(2, len(padded)) for n in (1, 2)}
    qwen = runs_of(result["families"][0])
    reads = {
        workload: {name: side["reads"] for name, side in qwen[workload, "code"]["sides"].items()}
        for workload in ("prefill", "decode")
    }
    assert reads["prefill"]["pread"] == reads["decode"]["pread"] == TOKENS * 16
    assert reads["decode"]["freetoken"] == TOKENS * 16
    # Now and then two n-grams share a row of so small a table.
    assert 0.9 * 8 * len(ngrams) < reads["prefill"]["freetoken"] <= 8 * len(ngrams)
    assert 0 < reads["decode"]["understage"] <= 8 * len(ngrams) < TOKENS * 16
    for family in result["families"]:
        assert family["cached"]["reads"] == 0
        for run in family["runs"]:
            assert run["sides"]["pread"]["reads"] == TOKENS * family["rows_per_token"]


def test_the_other_workloads_and_the_targets_follow_from_their_figures(result):
    for family in result["families"]:
        limit, cached, scale = family["limit"], family["cached"], family["scale"]
        assert limit["ratio"] == pytest.approx(
            limit["rows_per_second"] / limit["loop_reads_per_second"]
        )
        assert cached["ratio"] == pytest.approx(cached["p50_us"] / cached["disk_read_p50_us"])
        assert scale["tokens"]["to"]["tokens"] == 10 * scale["tokens"]["from"]["tokens"]
        # Rounding each head up to its own prime swells so small a table.
        assert scale["table"]["to"]["table_bytes"] > 3 * scale["table"]["from"]["table_bytes"]
        assert len(family["mixed"]) == 3
        for run in family["mixed"]:
            for side, figure, key in [
                ("decode", "p99_us", "p99_ratio"),
                ("prefill", "tokens_per_second", "prefill_ratio"),
            ]:
                assert run[side]["tokens"] == run[f"{side}_alone"]["tokens"] > 0
                assert run[key] == pytest.approx(run[side][figure] / run[f"{side}_alone"][figure])
    assert {run["codec"] for run in result["fp8"]} == {"e4m3", "e4m3_e8m0_32_row264"}
    assert len({target["name"] for target in result["targets"]}) == 33
    for target in result["targets"]:
        low, high = target["at_least"] or 0, target["at_most"] or math.inf
        assert target["met"] == (low <= target["value"] <= high)


def draw_chart(result, folder):
    (folder / "result.json").write_text(json.dumps(result))
    command = [sys.executable, ROOT / "tools/draw_chart.py", "result.json", "chart.svg"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_chart_has_a_bar_to_scale_for_each_side(result, tmp_path):
    assert draw_chart(result, tmp_path).returncode == 0
    chart = ElementTree.parse(tmp_path / "chart.svg")
    widths = [float(bar.get("width")) for bar in chart.iter(f"{SVG}rect")]
    runs = runs_of(result["families"][0])
    rates = [
        math.prod(runs["prefill", t]["sides"][side]["tokens_per_second"] for t in ("prose", "code"))
        for side in ("understage", "freetoken", "mmap", "pread")
    ]
    assert len(widths) == 16
    assert widths[:4] == pytest.approx(
        [max(widths) * math.sqrt(r / max(rates)) for r in rates], abs=0.1
    )


@pytest.mark.parametrize("result", [{"families": []}, {"tokens": 1}])
def test_the_chart_refuses_other_json(result, tmp_path):
    assert draw_chart(result, tmp_path).stderr.startswith("error: result.json")
    assert not (tmp_path / "chart.svg").exists()


def test_kept_tables_are_used_again_and_serve_as_a_checkpoint(any_cli):
    cli = any_cli
    flags = ["--workload=decode", "--text=code", f"--device={cli.device or 'host'}"]
    kept = bench(cli, "--keep", "--family=engram", "--baseline=mmap", "--rounds=2", *flags)
    (family,) = cli.report(*kept)["families"]
    assert [set(run["sides"]) for run in family["runs"]] == [{"understage", "mmap"}]
    (table,) = cli.scratch.glob("*.gguf")
    written = table.stat().st_mtime_ns
    assert "decode code" in cli.succeed(*kept)
    assert table.stat().st_mtime_ns == written
    (again,) = cli.report("bench", table, "--tokens=32", "--baseline=none", *flags)["families"]
    assert (again["family"], again["table_bytes"]) == ("engram", family["table_bytes"])
    assert again["runs"][0]["speedup"] == {}


def test_mmap_starts_cold_and_keeps_to_the_engines_budget(cli):
    if not cli.direct_io or machine.is_in_memory(cli.scratch):
        pytest.skip("needs a drive with direct I/O")
    table, config = cli.scratch / "qwen", cli.scratch / "config.toml"
    cli.succeed("synth", "qwen", table, "--size=16MiB")

    def faults_and_budget(settings):
        config.write_text(settings)
        for file in table.iterdir():
            file.read_bytes()
        flags = ["--workload=decode", "--text=unique", "--baseline=mmap", "--tokens=512"]
        (family,) = cli.report("bench", table, "--config", config, *flags)["families"]
        return family["runs"][0]["sides"]["mmap"]["reads"], family["budget_bytes"]

    # Two rows for each page: 86% of the pages are touched, and most touches are repeats.
    pages = (16 << 20) // mmap.PAGESIZE
    faults, budget = faults_and_budget("rows.cache_mib = 32")
    assert budget > 16 << 20
    assert 0.8 * pages < faults < 1.02 * pages
    faults, budget = faults_and_budget("rows = { cache_mib = 0, batch_tokens = 1 }")
    assert budget < 4 << 20
    assert faults > 1.4 * pages


@pytest.mark.parametrize(
    ("missing", "left"), [("io_uring", {"mmap", "pread"}), ("direct_io", {"mmap"})]
)
def test_it_says_what_it_leaves_out(cli, missing, left):
    flags = ["--family=engram", "--workload=limit,prefill", "--text=prose"]
    report = report_without(missing, cli, *bench(cli, *flags))
    (family,) = report["families"]
    left = left if cli.direct_io else {"mmap"}
    assert set(family["runs"][0]["sides"]) == left | {"understage"}
    assert "limit" not in family
    for name in (RIVALS - left) | {"limit"}:
        assert any("left out" in note and name in note for note in report["notes"])


def test_fio_raises_the_limit_if_it_does_better(cli):
    if not (shutil.which("fio") and cli.direct_io and machine.has_io_uring()):
        pytest.skip("needs fio, direct I/O and io_uring")
    (family,) = cli.report(*bench(cli, "--family=qwen", "--workload=limit", "--fio"))["families"]
    limit = family["limit"]
    best = max(limit["loop_reads_per_second"], limit["fio_reads_per_second"])
    assert limit["ratio"] == pytest.approx(limit["rows_per_second"] / best)


def test_ctrl_c_removes_the_tables(cli):
    command = [cli.binary, "bench", *TINY, "--rounds=1000", "--dir", cli.out.parent]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("measuring") for line in process.stderr)
        assert list(cli.out.parent.iterdir()) != []
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_SECONDS) == 1
        assert "interrupted" in process.stderr.read()
    assert list(cli.out.parent.iterdir()) == []


def test_bad_arguments_are_named(cli):
    assert "--dir" in cli.refusal("bench", "--keep")
    assert "--size" in cli.refusal("bench", "--size=1")
    assert "--tokens" in cli.refusal("bench", "--tokens=0")
    assert "absent" in cli.refusal("bench", cli.scratch / "absent")
    assert "--dir" in cli.refusal("bench", "--dir", cli.scratch / "absent")
    cli.environment["PATH"] = ""
    assert "fio" in cli.refusal(*bench(cli, "--fio"))
