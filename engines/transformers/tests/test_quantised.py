"""Each quantised form equals stock transformers on its dequantised weights."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

import architectures
import bundled
import tiny_models
import understage

pytestmark = pytest.mark.full

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 32]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
# Padded slots, and packed ones.
SLOTS = ({"engine_config": {"experts": {"slots": 2, "layout": "padded"}}}, {"slots": 2})


@pytest.fixture(scope="module")
def quantisers():
    return importlib.import_module("quantisers")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family, **changes):
        folder = tmp_path_factory.mktemp(family)
        architectures.build(family, **changes).save_pretrained(folder)
        return folder

    return save


def assert_equal_to_stock(quantised, plain, **options):
    import torch

    tokens = torch.tensor(bundled.prose(24, 400)).view(2, 12)
    for slots in SLOTS:
        model = understage.transformers.load(quantised, **slots, **options)
        expected = architectures.logits(type(model).from_pretrained(plain, **options), tokens)
        assert expected.isfinite().all()
        assert torch.equal(architectures.logits(model, tokens), expected)
    assert_the_gpu_path_agrees(model)


def assert_the_gpu_path_agrees(model):
    """A GPU decodes with torch's operations, which run on the CPU too."""
    import torch
    from understage.transformers._forms import decode

    claim = next(each._understage.claim for each in model.modules() if hasattr(each, "_understage"))
    form = claim.down.forms["down"]
    with understage.transformers.engine_of(model).acquire(claim.bank.layer, [1]) as lease:
        decode({"down": form}, lease.planes(1), expected := torch.empty(form.shape))
        assert torch.equal(form.in_torch(lease.planes(1), "down"), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_block_fp8(quantisers, saved, tmp_path, dtype):
    import torch

    source = tiny_models.rewrite(
        saved("qwen3_moe"),
        tmp_path / "source",
        lambda tensors: tensors.update(
            {k: v.to(getattr(torch, dtype)) for k, v in tensors.items()}
        ),
    )
    folders = quantisers.quantise_model(source, tmp_path, quantisers.block_fp8, FP8)
    assert_equal_to_stock(*folders, dtype=dtype)


def test_deepseeks_mxfp4(quantisers, saved, tmp_path):
    source = saved("deepseek_v4", intermediate_size=32)
    dense = {"dense": r"attn\.wo_b|o_b_proj", "for_dense": quantisers.block_fp8}
    folders = quantisers.quantise_model(source, tmp_path, quantisers.deepseek_fp4, FP8, **dense)
    assert_equal_to_stock(*folders)


def test_gpt_oss_mxfp4(quantisers, saved, tmp_path):
    assert_equal_to_stock(
        *quantisers.gpt_oss_mxfp4(saved("gpt_oss", intermediate_size=64), tmp_path)
    )


def test_nvfp4_with_qwens_table(quantisers, saved, tmp_path):
    import torch

    scale_2 = torch.tensor(0.004)

    def quantise(weight, is_table=False):
        return quantisers.modelopt_nvfp4(weight, scale_2 if is_table else None)

    shards = {}

    def quantise_table(tensors):
        for name in [name for name in tensors if ".ngram_embedding.shard_" in name]:
            parts, values = quantise(tensors[name], is_table=True)
            shards[name] = values.bfloat16()
            tensors.update({name: parts["weight"], f"{name}_scale": parts["weight_scale"]})
            tensors[name.partition("shard_")[0] + "weight_scale_2"] = scale_2

    source = saved("qwen4_exp", ple_embed_dim=512)
    quantised, plain = quantisers.quantise_model(source, tmp_path, quantise, NVFP4)
    quantised = tiny_models.rewrite(quantised, tmp_path / "with table", quantise_table)
    plain = tiny_models.rewrite(plain, tmp_path / "plain table", lambda each: each.update(shards))
    assert understage.Checkpoint(quantised).tables[0].encoding == "nvfp4"
    assert_equal_to_stock(quantised, plain)


@pytest.mark.parametrize(
    ("preset", "packing"),
    [
        ("W4A16", "pack-quantized"),
        ("W8A16", "pack-quantized"),
        ("W8A8", "int-quantized"),
        ("FP8", "float-quantized"),
        ("FP8_DYNAMIC", "float-quantized"),
        ("FP8_BLOCK", "float-quantized"),
        ("NVFP4A16", "nvfp4-pack-quantized"),
        ("MXFP4A16", "mxfp4-pack-quantized"),
        ("MXFP8A16", "mxfp8-quantized"),
    ],
)
def test_compressed_tensors(quantisers, saved, tmp_path, preset, packing):
    quantise, scheme = quantisers.compressed(preset, packing)
    assert_equal_to_stock(
        *quantisers.quantise_model(saved("qwen3_moe"), tmp_path, quantise, scheme)
    )


@pytest.mark.parametrize(
    ("preset", "packing", "message"),
    [
        ("W4A16_ASYM", "pack-quantized", "symmetric False"),
        ("W3A16", "pack-quantized", "num_bits 3"),
        ("MXFP6A16", "mxfp6-pack-quantized", "num_bits 6"),
    ],
)
def test_other_forms_open_but_are_refused(quantisers, saved, tmp_path, preset, packing, message):
    quantise, scheme = quantisers.compressed(preset, packing)
    folder, _ = quantisers.quantise_model(saved("qwen3_moe"), tmp_path, quantise, scheme)
    assert understage.Checkpoint(folder).expert_banks
    with pytest.raises(understage.UnsupportedError, match=message):
        understage.transformers.load(folder)
    # The tensors alone must stop it too.
    unlabelled = tiny_models.rewrite(folder, tmp_path / "unlabelled", len, quantization_config=None)
    with pytest.raises(understage.CheckpointError, match=r"experts\.0\.gate_proj|gate_up_proj"):
        understage.transformers.load(unlabelled)


@pytest.mark.parametrize(
    "extra",
    ["self_attn.o_proj.pre_quant_scale", "mlp.experts.3.up_proj.bias", "mlp.experts.codebook"],
)
def test_a_tensor_that_would_be_ignored_is_refused(quantisers, saved, tmp_path, extra):
    import torch

    folder, _ = quantisers.quantise_model(saved("qwen3_moe"), tmp_path, quantisers.block_fp8, FP8)
    name = f"model.layers.1.{extra}"
    edited = tiny_models.rewrite(
        folder, tmp_path / "edited", lambda each: each.update({name: torch.ones(32)})
    )
    with pytest.raises(understage.UnsupportedError, match=name):
        understage.transformers.load(edited)


def test_a_refusal_is_not_hidden_by_loader_threads_that_still_read(tmp_path):
    import torch
    from safetensors.torch import save_file
    from understage._adapters.schemes import Scheme
    from understage.transformers._dense import dense_weights

    path = tmp_path / "model.safetensors"
    save_file({"norm.weight": torch.ones(1 << 22)}, path)
    reads = []

    def refuse_while_reading(threads):
        with dense_weights([str(path)], lambda _: False, Scheme()) as weights:
            reads.extend(threads.submit(weights["norm.weight"].read) for _ in range(8))
            reads[0].result()
            raise understage.UnsupportedError("refused")

    with ThreadPoolExecutor(2) as threads, pytest.raises(understage.UnsupportedError):
        refuse_while_reading(threads)
    assert all(read.result().all() for read in reads)
