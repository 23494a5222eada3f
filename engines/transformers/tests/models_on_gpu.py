"""Served models on a real GPU, against stock transformers there. tools/test-gpu runs these."""

import pytest
import torch

import architectures
import bundled
import quantisers
import tiny_models
import understage
from test_architectures import REFUSED
from test_quantised import FP8, NVFP4

TOKENS = torch.tensor(bundled.prose(24, 400), device="cuda").view(2, 12)
# On a GPU, transformers would otherwise fetch kernels from the Hub.
STOCK = {"device_map": "cuda", "use_kernels": False, "experts_implementation": "grouped_mm"}


def assert_like_stock(folder, plain=None):
    few = understage.transformers.load(folder, device="cuda", slots=2)
    by_default = understage.transformers.load(folder, device="cuda")
    stock = type(few).from_pretrained(plain or folder, **STOCK)
    for tokens in (TOKENS, TOKENS[:1, :1]):
        found, expected = (architectures.logits(model, tokens) for model in (few, stock))
        assert expected.isfinite().all()
        assert torch.equal(architectures.logits(by_default, tokens), found)
        assert torch.equal(found, expected), ((found - expected).abs().max(), expected.abs().max())
    assert understage.transformers.engine_of(few).stats().expert_misses > 0


@pytest.mark.parametrize("family", sorted(set(architectures.ON_REGISTRY) - REFUSED.keys()))
def test_architectures(family, tmp_path):
    architectures.build(family).save_pretrained(tmp_path)
    assert_like_stock(tmp_path)


@pytest.mark.parametrize(
    ("quantise", "scheme"),
    [
        (quantisers.block_fp8, FP8),
        (quantisers.modelopt_nvfp4, NVFP4),
        quantisers.compressed("W4A16", "pack-quantized"),
        quantisers.compressed("W8A8", "int-quantized"),
        quantisers.compressed("MXFP4A16", "mxfp4-pack-quantized"),
    ],
    ids=["fp8", "nvfp4", "int4", "int8", "mxfp4"],
)
def test_quantised_experts(tmp_path, quantise, scheme):
    architectures.build("qwen3_moe").save_pretrained(tmp_path / "source")
    assert_like_stock(*quantisers.quantise_model(tmp_path / "source", tmp_path, quantise, scheme))


def test_gpt_oss_mxfp4(tmp_path):
    architectures.build("gpt_oss", intermediate_size=64).save_pretrained(tmp_path / "source")
    assert_like_stock(*quantisers.gpt_oss_mxfp4(tmp_path / "source", tmp_path))


def test_generating_with_an_fp8_table(tmp_path):
    fp8, plain = tiny_models.to_fp8(tiny_models.save("qwen4_exp", tmp_path / "source"), tmp_path)
    models = (
        understage.transformers.load(fp8, device="cuda", slots=4),
        tiny_models.stock(plain, **STOCK),
    )
    found, expected = (each.generate(TOKENS, max_new_tokens=16).tolist() for each in models)
    assert found == expected
