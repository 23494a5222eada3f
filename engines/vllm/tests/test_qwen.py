"""vLLM's own Qwen model, through us and through its `disk_offload`."""

import pytest
import torch
from vllm.models.qwen4_exp.nvidia.ngram_embedding import Qwen4ExpNGramEmbedding, stage_host_rows

import host
import understage
from checkpoints import QWEN_FORMS, QWEN_TOKENS, assert_bytes, qwen_table, with_config

# Where each sequence starts: a batch of decodes, a prompt, two prompts at once, and one decode.
STEPS = [[0, 1, 2, 3], [0, 90], [0, 7, 40], [0, 1]]
# vLLM decodes NVFP4 in a Triton kernel, and the interpreter takes milliseconds for a row.
DECODED_TOKENS = 3


def load_stock(folder, flags=""):
    config = host.configure(folder, flags, load_format="safetensors")
    # On the command line, vLLM allows this only with CUDA.
    config.engram_config.disk_offload = True
    return host.load(config)


def run_steps(loaded):
    """For each step and table: the first ids, all staged bytes, and the first values."""
    modules = host.modules_of(loaded, Qwen4ExpNGramEmbedding)
    results = []
    for number, bounds in enumerate(STEPS):
        tokens = QWEN_TOKENS[number * 30 :][: bounds[-1]]
        history = modules[0].ngram_size - 1
        context = QWEN_TOKENS[: (len(bounds) - 1) * history].view(-1, history)
        step = (tokens, torch.tensor(bounds), context)
        with host.stepping(loaded):
            stage_host_rows([(module, module.ngram_embedding) for module in modules], *step)
            for module in modules:
                table = module.ngram_embedding
                staged = [plane[: len(tokens)].clone() for plane, _ in table._planes.values()]
                rows = module(None, tokens[:DECODED_TOKENS], *step[1:])
                ids = module.compute_ngram_ids(*step)[:DECODED_TOKENS]
                results.append((ids, staged, table.dequantize(rows, torch.bfloat16).clone()))
    assert len(results) == 2 * len(STEPS)
    return results


def assert_same_steps(served, stock):
    for (_, our_planes, our_values), (_, planes, values) in zip(served, stock):
        for ours, theirs in zip([*our_planes, our_values], [*planes, values]):
            assert_bytes(ours, theirs)


@pytest.mark.parametrize("form", QWEN_FORMS)
def test_the_bytes_of_disk_offload(qwen_folders, form):
    folder = qwen_folders[form]
    served = host.load(host.configure(folder))
    steps = run_steps(served)
    assert_same_steps(steps, run_steps(load_stock(folder)))
    for (ids, _, values), layer in zip(steps, (0, 2)):
        # Triton's interpreter rounds towards zero, so NVFP4 may differ in the last bit.
        expected = qwen_table(folder, layer)[ids].flatten(1)
        torch.testing.assert_close(values, expected, atol=0, rtol=2**-7 if form == "nvfp4" else 0)

    assert served.tables.stats().reads > 0
    sizes = {name: each.numel() for name, each in served.model.named_parameters()}
    held = [size for name, size in sizes.items() if "ngram_emb" in name or "routed_exp" in name]
    assert max(held) <= 1


def test_a_table_of_another_type_than_the_config_says(qwen_folders, tmp_path):
    folder = with_config(qwen_folders["fp8"], tmp_path / "model", ple_embedding_dtype=None)
    with pytest.raises(understage.CheckpointError, match=r"layers.0.*as e4m3 with .* expects bf16"):
        host.load(host.configure(folder))


def test_a_table_that_cannot_be_served_is_not_allocated(qwen_folders, tmp_path):
    def add_zero_point(tensors):
        name = next(name for name in tensors if "shard_0." in name)
        tensors[name.replace("shard_0.weight", "zero_point")] = torch.zeros(1)

    folder = with_config(qwen_folders["bf16"], tmp_path / "model", add_zero_point)
    with pytest.raises(understage.UnsupportedError, match=r'no tables .*zero_point.*"tables"'):
        host.load(host.configure(folder))


def test_a_table_that_the_model_leaves_unclaimed(qwen_folders):
    config = host.configure(qwen_folders["bf16"])
    config.model_config.hf_text_config.ple_layer_ids = [1]
    with pytest.raises(understage.UnsupportedError, match="not claimed the table of layer 2"):
        host.load(config)
