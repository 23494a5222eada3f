"""`--memory` in each command, `estimate`, and models that are named by their id."""

import gzip
import json
import shutil

import pytest

from bundled import ROOT

MIB = 1 << 20
STEPS = 40


@pytest.fixture
def trace(cli):
    path = cli.scratch / "trace.jsonl"
    with gzip.open(ROOT / "assets/granite-1b-mixed.jsonl.gz", "rt") as lines:
        path.write_text("".join(lines.readlines()[: 1 + STEPS]))
    return path


@pytest.fixture
def model(cli):
    path = cli.scratch / "model.gguf"
    cli.succeed("synth", "deepseek", path, "--size", "1MiB", "--expert-layers", 24)
    return path


def config(cli, text=""):
    path = cli.scratch / "settings.toml"
    path.write_text(text + ("" if cli.direct_io else '\nio.direct = "off"'))
    return f"--config={path}"


def test_replay_fills_the_figure_and_serves_what_explicit_slots_do(any_cli, model, trace):
    cli = any_cli
    expected, _ = cli.replay(model, trace, slots=8)
    served, report = cli.replay(model, trace, slots=None, cache_mib=None, memory="20MiB")
    assert served.tobytes() == expected.tobytes()
    engine = report["engine"]
    assert 18 * MIB <= engine["host_bytes"] + engine["device_bytes"] <= 20 * MIB
    assert engine["experts"]["layout"] == ("packed" if cli.device else "padded")


def test_too_little_is_refused_with_the_minimum(cli, model, trace):
    for command in (["replay", "--trace", trace], ["estimate"]):
        assert "expected at least 2 MiB" in cli.refusal(*command, model, "--memory", "64KiB")
    assert (
        "expected at least" in cli.report("inspect", model, "--memory", "1MiB")["plan"]["refusal"]
    )


def test_gather_spends_nothing_on_experts(cli, model):
    _, report = cli.gather(model, [1, 2, 3], memory="40MiB")
    assert report["engine"]["experts"]["total_slots"] == 0
    assert 0 < report["engine"]["cache_bytes"] < report["engine"]["host_bytes"] <= 40 * MIB


def test_estimate_counts_the_misses_that_replay_has(cli, model, trace):
    flags = [model, "--trace", trace, config(cli)]
    sizes = cli.report("estimate", *flags, "--memory", "8MiB,20MiB,1TiB")["sizes"]
    assert [size["memory_bytes"] for size in sizes] == [8 * MIB, 20 * MIB, 1 << 40]
    for size in sizes:
        report = cli.report("replay", *flags, "--memory", size["memory_bytes"])
        assert (size["misses"], size["requests"]) == (report["misses"], report["requests"])
        assert size["slots"] == report["engine"]["experts"]["slots"]
    assert sizes[-1]["slots"] == 32
    assert 0 < sizes[0]["tokens_per_second"] < sizes[1]["tokens_per_second"]


def test_estimate_states_its_assumption_and_times_no_holes(cli):
    folder = cli.scratch / "models"
    folder.mkdir()
    sparse = folder / "sparse.gguf"
    cli.succeed("synth", "deepseek", sparse, "--size", "1MiB", "--sparse")
    report = cli.report("estimate", sparse, "--memory", "2MiB", config(cli))
    assert "real routing" in report["assumption"]
    assert "misses" not in report["sizes"][0]
    assert report["command"] is None
    assert list(folder.iterdir()) == [sparse]


@pytest.mark.parametrize("prefill", [0, 10])
def test_a_replay_records_its_own_trace(cli, model, trace, prefill):
    settings = config(cli, 'memory = "20MiB"\nexperts.record = "recorded.jsonl"')
    cli.succeed("replay", model, "--trace", trace, "--prefill", prefill, settings)
    recorded = (cli.scratch / "recorded.jsonl").read_text().splitlines()
    header, *steps = map(json.loads, recorded)
    assert (header["layers"], header["experts"], header["top_k"]) == (24, 32, 8)
    assert steps == [json.loads(line) for line in trace.read_text().splitlines()[1:]]


def test_inspect_and_doctor_advise_for_the_figure(cli, model):
    report = cli.report("inspect", model, "--memory", "30MiB")
    assert 29 * MIB < report["plan"]["host_bytes"] <= 30 * MIB
    served = sum(tensor["end"] - tensor["start"] for tensor in report["external_tensors"])
    assert 0 <= report["dense_bytes"] < model.stat().st_size - served
    assert "% of the experts are in memory" in cli.succeed("inspect", model, "--memory", "30MiB")

    advice = cli.report("doctor", model, "--memory", "30MiB")
    (check,) = (check for check in advice["checks"] if check["name"] == "memory")
    assert check["facts"]["slots"] == report["plan"]["experts"]["slots"] > 0
    assert "memory" not in advice["config"]


def test_a_model_is_found_in_the_hugging_face_cache(cli, model):
    cli.environment.pop("HF_HUB_CACHE", None)
    cli.environment["HF_HOME"] = str(cli.scratch / "home")
    repository = cli.scratch / "home/hub/models--some--model"
    snapshot = repository / "snapshots/abc123"
    (snapshot / "Q2_K").mkdir(parents=True)
    (repository / "snapshots/older").mkdir()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc123")
    (snapshot / "Q2_K/model-Q2_K.gguf").symlink_to(model)
    (snapshot / "mmproj-F16.gguf").touch()
    assert cli.report("inspect", "some/model")["family"] == "deepseek41"
    assert cli.report("verify", "some/model")["files"][0]["path"].endswith("model-Q2_K.gguf")
    (cli.scratch / "trace").write_text('{"layers": 1, "experts": 2, "top_k": 1} [[1]]')
    replay = ["replay", "some/model", "--trace", cli.scratch / "trace", "--memory", "30MiB"]
    assert cli.report(*replay)["misses"] == 1

    shutil.copy(model, snapshot / "model-Q8_0.gguf")
    assert "model-Q2_K.gguf, model-Q8_0.gguf" in cli.refusal("inspect", "some/model")
    tensors = cli.report("inspect", "some/model:q8_0")["external_tensors"]
    assert tensors[0]["file"].endswith("model-Q8_0.gguf")
    assert "no GGUF file with `Q4`" in cli.refusal("doctor", "some/model:Q4")
    assert "some/other" in cli.refusal("inspect", "some/other")
