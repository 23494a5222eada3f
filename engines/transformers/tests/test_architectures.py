"""Every MoE architecture of transformers is bit-equal to stock, or refused by name."""

import re

import pytest

import architectures
import bundled
import understage

pytestmark = pytest.mark.full

REFUSED = {
    "dbrx": r"ffn\.experts\.mlp\.v1 are not served",
    "doge": "states 16 experts",
    "ernie4_5_vl_moe": "applies ErnieFuseAndSplitTextVisionExperts",
    "jetmoe": "no module on transformers' registry",
    "llama4": "no module on transformers' registry",
    "nllb_moe": r"the form of tensor .*expert_0\.fc1.* is unknown",
    "openai_privacy_filter": "arithmetic of its own",
    "switch_transformers": r"expert_0\.wi\.weight are not served",
}
# Their experts are served to any other application.
ONLY_OPENED = ("ernie4_5_vl_moe", "jetmoe", "llama4", "openai_privacy_filter")
# The largest of the clamps.
LIMIT = 10


def test_the_sweep_has_found_the_registry():
    assert len(set(architectures.ON_REGISTRY) - REFUSED.keys()) >= 71
    assert set(architectures.OFF_REGISTRY) <= REFUSED.keys()


def test_the_docs_name_every_family():
    page = (bundled.ROOT / "docs/transformers.md").read_text()
    named = set(re.findall(r"`(\w+)`", page))
    assert not {*architectures.ON_REGISTRY, *architectures.OFF_REGISTRY} - named


@pytest.mark.parametrize("family", REFUSED)
def test_refused(family, tmp_path):
    architectures.build(family).save_pretrained(tmp_path)
    if family in ONLY_OPENED:
        assert understage.Checkpoint(tmp_path).expert_banks
    with pytest.raises(understage.CheckpointError, match=REFUSED[family]):
        understage.transformers.load(tmp_path)


@pytest.mark.parametrize("family", sorted(set(architectures.ON_REGISTRY) - REFUSED.keys()))
def test_served(family, tmp_path, monkeypatch):
    import torch

    built = architectures.build(family)
    built.save_pretrained(tmp_path)
    stock = type(built).from_pretrained(tmp_path)
    model = understage.transformers.load(tmp_path, slots=2)
    assert type(model) is type(stock)
    left_out = stock.state_dict().keys() - model.state_dict().keys()
    is_served = r"(experts\.(gate_up|up|down)_proj|(ngram_embedding|tokens_per_layer)\.weight)$"
    on_registry = [name for name, each in stock.named_modules() if hasattr(each, "is_transposed")]
    assert all(re.search(is_served, name) for name in left_out)
    assert {f"{name}.down_proj" for name in on_registry} <= left_out

    gate_inputs = []
    experts_class = type(stock.get_submodule(on_registry[0]))
    apply_gate = experts_class._apply_gate
    monkeypatch.setattr(
        experts_class,
        "_apply_gate",
        lambda module, values: (gate_inputs.append(values.max()), apply_gate(module, values))[1],
    )
    tokens = torch.tensor(bundled.prose(24, 400)).view(2, 12)
    for inputs in (tokens, tokens[:1, :1]):
        expected = architectures.logits(stock, inputs)
        assert expected.isfinite().all()
        assert torch.equal(architectures.logits(model, inputs), expected)
    if apply_gate.__name__ != "_default_apply_gate":
        assert max(gate_inputs) > LIMIT
    stats = understage.transformers.engine_of(model).stats()
    assert stats.expert_misses > 0
    has_table = family in ("gemma4", "qwen4_exp", "qwen4_moe")
    assert any(name.endswith(".weight") for name in left_out) == has_table


def test_another_towers_experts_are_loaded_with_a_warning(tmp_path):
    import torch

    sizes = {
        "hidden_size": 128,
        "num_hidden_layers": 1,
        "num_experts": 8,
        "moe_intermediate_size": 32,
    }
    text = {**sizes, "shared_expert_intermediate_size": 32}
    talker = {"text_config": text, "spatial_merge_size": 2}
    built = architectures.build("qwen3_omni_moe", enable_audio_output=True, talker_config=talker)
    built.save_pretrained(tmp_path)
    with pytest.warns(RuntimeWarning, match="talker.* are not served"):
        model = understage.transformers.load(tmp_path)
    found, expected = (each.talker.model.layers[0].mlp.experts for each in (model, built))
    inputs = (torch.ones(1, 128).bfloat16(), torch.tensor([[1, 2]]), torch.ones(1, 2))
    assert torch.equal(found(*inputs), expected(*inputs))
    assert not any(".experts." in name for name in model.thinker.state_dict())


def test_a_model_with_only_a_table(tmp_path):
    import torch

    built = architectures.build("gemma4", enable_moe_block=False)
    built.save_pretrained(tmp_path)
    model = understage.transformers.load(tmp_path)
    assert not understage.transformers.engine_of(model).checkpoint.expert_banks
    tokens = torch.tensor(bundled.prose(24, 400)).view(2, 12)
    expected = architectures.logits(type(built).from_pretrained(tmp_path), tokens)
    assert torch.equal(architectures.logits(model, tokens), expected)


@pytest.mark.parametrize("bit_equal", [True, False])
def test_experts_that_transformers_transposes(tmp_path, bit_equal):
    """Qwen3-VL is published so."""
    import torch

    import tiny_models

    def transpose(tensors):
        tensors.update({k: v.mT.contiguous() for k, v in tensors.items() if ".experts." in k})

    built = architectures.build("qwen3_vl_moe")
    built.save_pretrained(tmp_path / "saved")
    folder = tiny_models.rewrite(tmp_path / "saved", tmp_path / "transposed", transpose)
    model = understage.transformers.load(folder, bit_equal=bit_equal)
    assert understage.Checkpoint(folder).expert_banks[0].planes[0].shape == (128, 64)
    tokens = torch.tensor(bundled.prose(24, 400)).view(2, 12)
    expected = architectures.logits(type(built).from_pretrained(folder), tokens)
    tolerance = 0 if bit_equal else 0.02
    torch.testing.assert_close(
        architectures.logits(model, tokens), expected, atol=tolerance, rtol=0
    )
