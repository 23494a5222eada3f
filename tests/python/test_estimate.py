"""`estimate` before a download: from a server that acts as the hub, and from a download's start."""

import json
import math
import os
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGUFWriter
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file

from fake_hub import Hub

MIB, GIB = 1 << 20, 1 << 30
LAYERS, EXPERTS, WIDTH = 12, 1024, 256
CACHE_BYTES_PER_TOKEN = LAYERS * 2 * WIDTH * 2
TOKEN = "hf_not-a-real-token"
NAME = "some/model-GGUF"
SPLIT = "Q8_0/model-Q8_0-00001-of-00003.gguf"


def save_sparse(path, kind, tokenizer_mib=0, **options):
    """A whole model whose weights are holes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = GGUFWriter(path, "qwen3moe", **options)
    keys = {"block_count": LAYERS, "embedding_length": WIDTH, "attention.head_count": 4}
    keys |= {"context_length": 65536, "expert_count": EXPERTS, "expert_used_count": 8}
    for key, value in keys.items():
        writer.add_uint32(f"qwen3moe.{key}", value)
    writer.add_array("tokenizer.ggml.tokens", ["x" * 1016] * (1 + 1024 * tokenizer_mib))
    shapes = {"token_embd": (8192, WIDTH)}
    for layer in range(LAYERS):
        shapes[f"blk.{layer}.attn_qkv"] = (3 * WIDTH, WIDTH)
        for plane in ("gate", "up", "down"):
            shapes[f"blk.{layer}.ffn_{plane}_exps"] = (EXPERTS, 32, WIDTH)
        shapes[f"blk.{layer}.ffn_down_exps"] = (EXPERTS, WIDTH, 32)
    shapes["output"] = (8192, WIDTH)
    block, block_bytes = GGML_QUANT_SIZES[kind]
    for name, shape in shapes.items():
        size = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for file, tensors in zip(writer.fout, writer.tensors):
        writer.write_padding(file, file.tell())
        file.truncate(file.tell() + sum(tensor.nbytes for tensor in tensors.values()))
    writer.close()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    # The largest published tokenizers take about this much.
    save_sparse(root / NAME / "model-Q4_0.gguf", Type.Q4_0, tokenizer_mib=16)
    save_sparse(root / NAME / "Q8_0/model-Q8_0.gguf", Type.Q8_0, 1, split_max_tensors=19)
    save_sparse(root / NAME / "it's a model-BF16.gguf", Type.BF16)
    for name in ("mmproj-F16.gguf", "model.imatrix.gguf", "README.md", "model-Q2_K.gguf"):
        (root / NAME / name).write_text("no model")
    yield root
    shutil.rmtree(root)


def connect(cli, hub):
    is_kept = lambda key: not key.upper().startswith(("HF_", "HUGGING", "LLAMA_", "TRANSFORMERS_"))  # noqa: E731
    kept = filter(is_kept, cli.environment)
    cli.environment = {key: cli.environment[key] for key in kept if "proxy" not in key.lower()}
    (cli.scratch / "temporary").mkdir()
    cli.environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(cli.scratch / "home")}
    cli.environment["TMPDIR"] = str(cli.scratch / "temporary")
    yield hub
    hub.close()
    assert list((cli.scratch / "temporary").iterdir()) == []


@pytest.fixture
def hub(cli, root):
    yield from connect(cli, Hub(root))


def slots(report):
    return [size["total_slots"] for size in report["sizes"]]


def planned_slots(cli, path):
    return [cli.report("inspect", path, "--memory=250MiB")["plan"]["experts"]["total_slots"]]


def least_memory(cli, model):
    """A figure that is too small is refused as soon as the headers have been read."""
    message = cli.refusal("estimate", model, "--memory=1MiB")
    assert "expected at least" in message
    return message.partition("expected at least")[2]


def test_a_repositorys_quantisations_are_compared_from_their_headers(cli, hub, root):
    hub.gate = cli.environment["HF_TOKEN"] = TOKEN
    report = cli.report("estimate", NAME, "--memory=250MiB")
    rows = {row["name"]: row for row in report["quantisations"]}
    assert list(rows) == ["Q4_0", "Q8_0", "BF16", "Q2_K"]
    assert "does not start with GGUF" in rows.pop("Q2_K")["refusals"][0]
    for name, row in rows.items():
        files = sorted((root / NAME).rglob(f"*{name}*.gguf"))
        assert row["bytes"] == sum(file.stat().st_size for file in files)
        assert slots(row) == pytest.approx(planned_slots(cli, files[0]), rel=0.01)
        assert hub.sent(name) < 20 * MIB
        [size] = row["sizes"]
        low, high = size["tokens_per_second_range"]
        assert 0 < low < size["tokens_per_second"] < high <= 2 * low
        assert size["compute_seconds_per_token"] > 0
        assert row["fits_disk"]
    shares = [row["sizes"][0]["resident_share"] for row in rows.values()]
    assert 1 > shares[0] > shares[1] > shares[2] > 0
    command = f"understage llama --memory 250MiB -- llama-server -hf {NAME}:{report['chosen']}"
    assert report["command"] == command
    assert hub.sent("mmproj") == hub.sent("imatrix") == 0
    assert {(each.is_for_cdn, each.authorization) for each in hub.requests} == {
        (False, f"Bearer {TOKEN}"),
        (True, None),
    }


def test_the_table_says_what_fits_and_quotes_the_command(cli, hub):
    url = f"{hub.url}/{NAME}/blob/main/it's%20a%20model-BF16.gguf?download=true"
    lines = cli.succeed("estimate", url, "--memory=250MiB, 1GiB", "--context=2048").splitlines()
    assert "experts in memory" in lines[0]
    assert "8000-token prompt" in lines[0]
    assert "%" in lines[1]
    assert "all: it fits" in lines[2]
    assert "slots" not in "".join(lines)
    ending = ["-hf", NAME, "-hff", "it's a model-BF16.gguf", "-c", "2048"]
    assert shlex.split(lines[-1])[-6:] == ending


def test_a_full_context_takes_its_cache_from_the_experts(cli, hub, root):
    report = cli.report("estimate", f"{NAME}:q8_0", "--memory=300MiB", "--context=8192")
    empty = cli.report("inspect", root / NAME / SPLIT, "--memory=300MiB")["plan"]["experts"]
    taken = empty["slot_bytes"] - report["sizes"][0]["slot_bytes"]
    assert taken == pytest.approx(8192 * CACHE_BYTES_PER_TOKEN, rel=0.05)
    assert [row["name"] for row in report["quantisations"]] == ["Q8_0"]
    refusal = cli.refusal("estimate", f"{NAME}:q8_0", "--memory=250MiB", "--context=32768")
    assert "expected at least" in refusal


def test_each_way_to_name_a_model_finds_the_same_one(cli, hub, root):
    cli.environment["HF_TOKEN"] = TOKEN
    second = SPLIT.replace("00001", "00002")
    expected = least_memory(cli, root / NAME / SPLIT)
    assert hub.requests == []
    assert least_memory(cli, f"{hub.cdn}/{NAME}/{SPLIT}") == expected
    assert {request.authorization for request in hub.requests} == {None}
    for name in (f"resolve/main/{second}", f"blob/main/{SPLIT}", "tree/main/Q8_0"):
        assert least_memory(cli, f"{hub.url}/{NAME}/{name}") == expected


def test_a_server_that_ignores_ranges_sends_little_more_than_the_header(cli, hub, root):
    hub.honours_ranges = False
    path = root / NAME / "it's a model-BF16.gguf"
    assert least_memory(cli, f"{NAME}:BF16") == least_memory(cli, path)
    # What the sockets' buffers hold is sent, and never read.
    assert hub.sent() < 20 * MIB < path.stat().st_size / 10


@pytest.mark.parametrize("ending", ["", ".part"])
def test_the_start_of_a_download_will_do(cli, root, ending):
    whole, start = root / NAME / "model-Q4_0.gguf", cli.scratch / f"model.gguf{ending}"
    with open(whole, "rb") as file:
        start.write_bytes(file.read(17 * MIB))
    assert least_memory(cli, start) == least_memory(cli, whole)
    os.truncate(start, MIB)
    assert "header runs to byte" in cli.refusal("estimate", start)


def test_the_first_of_several_parts_will_do(cli, root):
    first = shutil.copy(root / NAME / SPLIT, cli.scratch)
    report = cli.report("estimate", first, "--memory=250MiB")
    [row] = report["quantisations"]
    parts = [path.stat().st_size for path in sorted((root / NAME / "Q8_0").iterdir())]
    assert row["missing_bytes"] == pytest.approx(sum(parts[1:]), rel=0.001)
    assert slots(report) == pytest.approx(planned_slots(cli, root / NAME / SPLIT), rel=0.01)


def test_a_model_in_the_cache_needs_no_network_and_no_figure(cli, hub, root):
    snapshot = cli.scratch / "home/hub/models--some--model-GGUF/snapshots/abc"
    snapshot.mkdir(parents=True)
    (snapshot / "model-Q4_0.gguf").symlink_to(root / NAME / "model-Q4_0.gguf")
    report = cli.report("estimate", NAME)
    assert (hub.requests, report["sizes"][0]["fits_memory"]) == ([], True)
    assert report["command"] == f"understage llama -- llama-server -m {snapshot}/model-Q4_0.gguf"
    assert least_memory(cli, f"{NAME}:Q8_0") == least_memory(cli, root / NAME / SPLIT)


def test_a_safetensors_repository_is_planned_for_transformers(cli, hub, root):
    folder = root / "some/folder"
    folder.mkdir(parents=True)
    config = {"model_type": "qwen3_moe", "num_experts": 64, "num_experts_per_tok": 2}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 32}
    (folder / "config.json").write_text(json.dumps(config))
    index = {}
    for layer in range(2):
        names = [
            f"mlp.experts.{n}.{part}_proj" for n in range(64) for part in ("gate", "up", "down")
        ]
        names = [f"model.layers.{layer}.{name}.weight" for name in [*names, "self_attn.q_proj"]]
        save_file({n: np.ones((32, 32), "f2") for n in names}, folder / f"{layer}.safetensors")
        index |= dict.fromkeys(names, f"{layer}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    cli.environment["HF_TOKEN"] = TOKEN
    report = cli.report("estimate", "some/folder", "--memory=1GiB")
    assert report["dense_bytes"] == cli.report("inspect", folder)["dense_bytes"]
    assert report["command"] == "python -m understage.transformers chat some/folder --memory 1GiB"
    assert report["sizes"][0]["fits_memory"]
    # Each token takes 256 bytes.
    refusal = cli.refusal("estimate", "some/folder", "--memory=1GiB", f"--context={MIB}")
    assert "expected at least" in refusal
    redirected = [each for each in hub.requests if "resolve-cache" in each.path]
    assert {each.authorization for each in redirected} == {None}


def test_the_constants_of_a_table_are_fetched(cli, hub, root, qwen):
    # The table opens, and only then is it found to have no experts.
    qwen.save(root / "some/table", files=2)
    assert "has no routed experts" in cli.refusal("estimate", "some/table")


@pytest.mark.parametrize(
    ("model", "faults", "cause"),
    [
        ("some/other", [], "some/other: it was not found on the hub; if it is private"),
        (f"{NAME}:Q3_K", [], "no quantisation `Q3_K`; it has Q8_0, BF16, Q2_K, Q4_0"),
        (f"HUB/{NAME}/tree/old", [], "no such branch"),
        (f"HUB/{NAME}/blob/main/other.gguf", [], "other.gguf was not found"),
        (NAME, [(429, {"RateLimit": '"api";r=0;t=55'})], "try again in 55 seconds"),
        (NAME, [(503, {"Retry-After": 0})] * 3, "answered 503"),
        (NAME, [(401, {"X-Error-Message": "Invalid credentials"})], "refused your token"),
        (NAME, [(400, {"X-Error-Message": f"bad {TOKEN}"})], "bad [token]"),
        (NAME, [(307, {"Location": "/api/models/new/name/tree/main"})], "moved to"),
        (NAME, [(307, {"Location": "/again"})] * 9, "redirects more than"),
        (NAME, [(200, {}, b"<html>")], "did not answer with a list of files"),
        (NAME, [(200, {"Link": '<?more>; rel="next"'}, b"[]")] * 64, "more than 64 pages"),
        (NAME, [(200, {}, b"[]")], "it holds no model"),
        (NAME, [None], "timeout"),
    ],
)
def test_a_refusal_gives_its_cause_and_never_the_token(cli, hub, model, faults, cause):
    cli.environment |= {
        "HF_TOKEN": TOKEN,
        "HF_HUB_DOWNLOAD_TIMEOUT": "1" if None in faults else "60",
    }
    hub.faults += faults
    message = cli.refusal("estimate", model.replace("HUB", hub.url))
    assert cause in message
    assert TOKEN not in message


def test_a_gated_model_needs_the_token_that_logging_in_stored(cli, hub):
    hub.gate = TOKEN
    assert "it is gated" in cli.refusal("estimate", NAME)
    (cli.scratch / "home").mkdir()
    (cli.scratch / "home/token").write_text(TOKEN + "\n")
    hub.faults.append((429, {"Retry-After": 0}))
    least_memory(cli, f"{NAME}:BF16")


def test_a_next_page_on_another_host_gets_no_token(cli, hub):
    cli.environment["HF_TOKEN"] = TOKEN
    hub.faults += [(200, {"Link": f'<{hub.cdn}/more>; rel="next"'}, b"[]"), (200, {}, b"[]")]
    cli.refusal("estimate", NAME)
    assert [each.authorization for each in hub.requests] == [f"Bearer {TOKEN}", None]


def test_offline_and_unreachable_are_told_apart(cli, hub):
    cli.environment["HF_HUB_OFFLINE"] = "true"
    assert "HF_HUB_OFFLINE" in cli.refusal("estimate", NAME)
    assert hub.requests == []
    del cli.environment["HF_HUB_OFFLINE"]
    hub.close()
    assert f"cannot reach {hub.url}" in cli.refusal("estimate", NAME)


def test_a_proxy_is_chosen_by_the_scheme_unless_the_host_is_exempt(cli, hub):
    # The second server stands for a proxy that refuses.
    for variables, cause in [
        ({"HTTPS_PROXY": hub.cdn}, "not found"),
        ({"http_proxy": hub.cdn}, "through the proxy"),
        ({"no_proxy": "127.0.0.1"}, "not found"),
    ]:
        cli.environment |= variables
        hub.faults[:] = [(407, {})] if "proxy" in cause else []
        hub.requests.clear()
        message = cli.refusal("estimate", "some/other")
        assert cause in message or "407" in message
        assert [each.is_for_cdn for each in hub.requests] == ["proxy" in cause]


@pytest.fixture
def secure_hub(cli, root):
    file = cli.scratch / "hub.pem"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=hub"
    )
    more = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    files = ["-keyout", file, "-out", file]
    subprocess.run([*command.split(), *more.split(), *files], check=True, capture_output=True)
    yield from connect(cli, Hub(root, file))


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_certificate_must_be_trusted(cli, secure_hub, variable):
    assert "certificate" in cli.refusal("estimate", NAME)
    cli.environment[variable] = str(cli.scratch / "hub.pem")
    least_memory(cli, f"{NAME}:BF16")


def test_a_decimal_comma_is_not_taken_for_two_sizes(cli):
    assert "write 1.5GB" in cli.refusal("estimate", "model.gguf", "--memory=1,5GB")
