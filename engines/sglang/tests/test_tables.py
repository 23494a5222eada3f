"""SGLang's own Qwen and DeepSeek V4.1, with their tables served and with them loaded."""

import gc
import logging
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import sglang
import torch
from sglang.srt.layers.engram import Engram, EngramHasher
from sglang.srt.layers.engram_staging import EngramRowStager
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.models import qwen4_exp

import host
import manual
import server_fixtures
import understage
from checkpoints import ENGRAM_FORMS, QWEN_FORMS, QWEN_TOKENS, assert_bytes, qwen_table

TWO = f"{host.BREAKABLE} --tp-size 2"
# Without a cache, the bytes that an engine fetches are those of the rows that it was asked for.
NO_CACHE = {"config": {"rows": {"cache_mib": 0}}}


def qwen_rows(loaded):
    """For each table: SGLang's ids for a prompt, and what its module gives."""
    results = []
    pool = SimpleNamespace(ple_window_cache=None)
    for module in host.modules_of(loaded, qwen4_exp.Qwen4ExpNGramEmbedding):
        count = len(QWEN_TOKENS) - module.ngram_size + 1
        batch = SimpleNamespace(
            mode=ForwardMode.EXTEND,
            use_decode_fast_path=False,
            physical_tokens=count,
            ngram_context=QWEN_TOKENS[None],
            req_indices=torch.zeros(count, dtype=torch.long),
            token_offsets=torch.arange(count),
        )
        with mock.patch.object(qwen4_exp, "get_req_to_token_pool", return_value=pool):
            results.append((module.compute_ngram_ids(batch), module(batch, None)))
    assert len(results) == 2
    return results


def check_qwen(loaded, folder):
    for (ids, rows), layer in zip(qwen_rows(loaded), (0, 2)):
        assert_bytes(rows, qwen_table(folder, layer)[ids].flatten(1))


def engram_rows(loaded, folder):
    [hasher] = host.modules_of(loaded, EngramHasher)
    hasher.init_history(1, "cpu")
    count = len(folder.tokens)
    batch = SimpleNamespace(
        forward_mode=ForwardMode.EXTEND,
        positions=torch.arange(count),
        req_pool_indices=torch.tensor([0]),
        extend_seq_lens=torch.tensor([count]),
        extend_seq_lens_cpu=[count],
        extend_start_loc=torch.tensor([0]),
        engram_history=None,
        engram_staged_rows=None,
        out_cache_loc=None,
    )
    ids = hasher(torch.tensor(folder.tokens), batch)
    engrams = host.modules_of(loaded, Engram)
    return [each.embed_rows(ids[:, each.layer_hash_index], batch, False) for each in engrams]


def check_engram(loaded, folder):
    first, second = engram_rows(loaded, folder)
    assert_bytes(first, folder.rows(1))
    assert_bytes(second, folder.rows(2))


@pytest.mark.parametrize("form", QWEN_FORMS)
def test_qwen(qwen_folders, form):
    folder = qwen_folders[form]
    served = host.load(host.configure(folder))
    check_qwen(served, folder)
    assert not [name for name, _ in served.model.named_parameters() if "ngram_emb" in name]
    # SGLang itself cannot load NVFP4.
    if form != "nvfp4":
        stock = host.load(host.configure(folder, load_format="auto"))
        assert stock.engine is None
        for (_, ours), (_, theirs) in zip(qwen_rows(served), qwen_rows(stock)):
            assert_bytes(ours, theirs)


@pytest.mark.parametrize("form", ENGRAM_FORMS)
def test_engram(engram_folders, form):
    folder = engram_folders[form]
    served = host.load_deepseek(folder, config={"io": {"check_download": form != "huge"}})
    check_engram(served, folder)
    assert not [name for name, _ in served.model.named_parameters() if "engram.embed" in name]
    assert EngramRowStager.from_model(served.model, None, "cpu") is None
    assert torch.equal(served.model.model.norm.weight.bfloat16(), folder.DENSE)
    if form != "huge":
        check_engram(host.load_deepseek(folder, load_format="auto"), folder)


def test_each_replay_reads_its_own_ids(engram_folders):
    folder = engram_folders["fp8"]
    table = host.modules_of(host.load_deepseek(folder), Engram)[0].embed
    ids = torch.full_like(folder.ids(1), 1 << 30)
    with host.capturing() as breaks:
        rows = table(ids)
    [replay] = breaks
    for order in (torch.arange(len(ids)), torch.arange(len(ids)).flip(0)):
        ids.copy_(folder.ids(1)[order])
        replay()
        assert_bytes(rows, folder.rows(1)[order])
    assert table(ids[:0]).shape == (0, 24, 256)


def on_each_rank(rank, rendezvous, qwen_folders, engram_folder):
    host.join_group(host.configure(qwen_folders["fp8"], TWO, rank=rank), rendezvous, rank, 2)
    for form in ("fp8", "odd"):
        check_qwen(
            host.load(host.configure(qwen_folders[form], TWO, rank=rank)), qwen_folders[form]
        )
    served = host.load_deepseek(engram_folder, TWO, rank=rank, **NO_CACHE)
    check_engram(served, engram_folder)
    return served.engine.stats().useful_bytes


def test_two_ranks(ranks, qwen_folders, engram_folders, tmp_path):
    folder = engram_folders["fp8"]
    fetched = ranks.run(on_each_rank, tmp_path / "group", qwen_folders, folder)
    alone = host.load_deepseek(folder, **NO_CACHE)
    check_engram(alone, folder)
    # Together they fetch what one rank does alone, so no row has two readers.
    assert min(fetched) > 0
    assert sum(fetched) == alone.engine.stats().useful_bytes


def test_the_commands_in_the_docs(qwen_folders):
    page = "\n".join(manual.commands("sglang serve"))
    commands = re.findall(r"^sglang serve --model-path \S+ (.*)", page, re.MULTILINE)
    assert commands
    for flags in commands:
        assert host.load(host.configure(qwen_folders["fp8"], flags, load_format="auto")).engine


def test_the_figure_and_the_log(engram_folders, caplog):
    folder = engram_folders["fp8"]
    # SGLang's command line replaces the root's handlers.
    logger = logging.getLogger("understage")
    with mock.patch.object(logger, "handlers", [caplog.handler]):
        served = host.load_deepseek(folder, memory="40MiB")
        assert served.engine.info.host_bytes <= 40 << 20
        check_engram(served, folder)
        del served
        gc.collect()
    assert re.search(r"serving \d+ table rows with a cache of \d+ MiB, in \d+ MiB", caplog.text)
    assert re.search(r"Understage: [\d.]+ .iB were read; stalled", caplog.text)


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        ("--cuda-graph-backend-decode full", {}, "decode full; give .*-decode breakable"),
        ("--weight-loader-disable-mmap", {}, "does not support --weight-loader-disable-mmap"),
        ("""--engram-config '{"placement": "cpu"}'""", {}, "does not support --engram-config"),
        ("", {"slots": 8}, "unknown setting understage.slots"),
    ],
)
def test_refusals(engram_folders, flags, settings, message):
    with pytest.raises(understage.Error, match=message):
        host.load_deepseek(engram_folders["fp8"], f"{host.BREAKABLE} {flags}", **settings)


def test_another_version_or_a_name_that_has_moved(qwen_folders, monkeypatch):
    server_args = host.configure(qwen_folders["fp8"])
    monkeypatch.delattr(qwen4_exp, "Qwen4ExpPinnedHostEmbedding")
    with pytest.raises(understage.UnsupportedError, match=r"needs sglang\..*PinnedHostEmbedding"):
        host.load(server_args)
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    with pytest.raises(understage.UnsupportedError, match=r"needs SGLang 1\.0, found 1\.1\.0"):
        host.load(server_args)


def test_torch_and_transformers_are_those_that_it_pins():
    server_fixtures.assert_pins_are_met("sglang")
