"""vLLM's DeepSeek V4.1, as far as it runs without a GPU: its loading, hashing and Engram rows."""

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.models.deepseek_v41.common.engram import Engram, NgramHashState
from vllm.models.deepseek_v41.nvidia import model as deepseek

import host
import understage
from checkpoints import ENGRAM_FORMS, assert_bytes

# The model has only its tables' weights, and so would fail vLLM's check that all were loaded.
FLAGS = """--model-loader-extra-config '{"enable_weights_track": false}'"""


def load(folder, flags="", **settings):
    config = host.configure(folder.path, f"{FLAGS} {flags}", **settings)
    config.model_config.hf_config.quantization_config = folder.quantization_config
    with host.deepseek_without_gpu(folder):
        return host.load(config)


def hash_tokens(loaded, tokens):
    """[token, table, head], by vLLM's kernel."""
    [hasher] = host.modules_of(loaded, NgramHashState)
    count = len(tokens)
    none_before = torch.full((1, hasher.lookback_depth), -1)
    masks = torch.zeros(count, dtype=torch.bool), torch.zeros_like(none_before, dtype=torch.bool)
    bounds = torch.tensor([0, count])
    return hasher(
        torch.tensor(tokens), torch.arange(count), bounds, masks[0], none_before, masks[1]
    )


def embed(loaded, ids):
    """In the model's order: both layers start reading before either takes its rows."""
    engrams = host.modules_of(loaded, Engram)
    for index, engram in enumerate(engrams):
        engram.prepare_embeddings(ids[:, index])
    return [engram.embed(ids[:, index]) for index, engram in enumerate(engrams)]


def check_rows(loaded, folder):
    with host.stepping(loaded):
        first, second = embed(loaded, hash_tokens(loaded, folder.tokens))
    assert_bytes(first, folder.rows(1))
    assert_bytes(second, folder.rows(2))


@pytest.fixture(scope="module")
def folder(engram_folders):
    return engram_folders["fp8"]


@pytest.fixture(scope="module")
def loaded(folder):
    return load(folder)


@pytest.mark.parametrize("form", ENGRAM_FORMS)
def test_the_reference_rows(engram_folders, form):
    loaded = load(engram_folders[form], config={"io": {"check_download": form != "huge"}})
    check_rows(loaded, engram_folders[form])
    assert not [name for name, _ in loaded.model.named_parameters() if "engram.embed" in name]
    assert_bytes(loaded.model.language_model.model.norm.weight.data, engram_folders[form].DENSE)
    assert deepseek.Engram is Engram


def test_dead_ids_give_zeros(loaded, folder):
    ids = torch.stack([folder.ids(1), folder.ids(2)], dim=1)
    expected = folder.rows(1)
    for dead in (slice(3, 9), slice(None)):
        ids[dead] = -1
        expected[dead] = 0
        assert_bytes(embed(loaded, ids)[0], expected)
    assert embed(loaded, ids[:0])[0].shape == (0, 24, 256)


def test_a_step_after_one_that_was_given_up(loaded, folder):
    host.modules_of(loaded, Engram)[0].prepare_embeddings(folder.ids(1).flip(0))
    check_rows(loaded, folder)


def test_a_capture_reads_nothing_and_each_replay_reads_its_own_ids(loaded, folder):
    ids = torch.full((len(folder.tokens), 2, 24), 1 << 30)
    with host.capturing() as capture:
        rows = embed(loaded, ids)
    assert capture.num_eager_breaks == 4
    for order in (torch.arange(len(ids)), torch.arange(len(ids)).flip(0)):
        ids.copy_(torch.stack([folder.ids(1), folder.ids(2)], dim=1)[order])
        capture.replay()
        assert_bytes(rows[1], folder.rows(2)[order])


def test_a_full_graph_is_refused(loaded):
    full = set_forward_context(None, loaded.config, cudagraph_runtime_mode=CUDAGraphMode.FULL)
    with full, host.capturing(), pytest.raises(understage.UnsupportedError, match="FULL"):
        embed(loaded, torch.zeros(1, 2, 24, dtype=torch.int32))
