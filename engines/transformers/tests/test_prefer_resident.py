"""`prefer_resident` under transformers."""

import importlib
import logging

import pytest

import architectures
import tiny_models
import understage
from test_transformers import load

pytestmark = pytest.mark.full

_WIDER = {
    **dict.fromkeys(["n_routed_experts", "num_experts", "num_local_experts"], 16),
    "num_experts_per_tok": 4,
    "initializer_range": 0.05,
}


@pytest.fixture(scope="module")
def torch():
    return importlib.import_module("torch")


def replacements(model):
    return understage.transformers.engine_of(model).stats().expert_replacements


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granitemoe", {}),
        ("qwen3_moe", {}),
        ("gpt_oss", {}),
        ("minimax_m2", {}),
        ("deepseek_v3", {}),
        ("glm4_moe", {"n_group": 1}),
        ("deepseek_v2", {"n_group": 2, "topk_group": 1, "topk_method": "group_limited_greedy"}),
    ],
)
def test_each_form_of_router(torch, tmp_path, caplog, family, changes):
    architectures.build(family, **_WIDER, **changes).save_pretrained(tmp_path)
    stock = tiny_models.stock(tmp_path)
    with caplog.at_level(logging.INFO, "understage"):
        model = load(tmp_path, slots=8, prefer_resident="strong")
    assert "prefer_resident is on" in caplog.text
    for length in (40, 2):
        prompt = torch.arange(length)[None]
        assert torch.equal(model(prompt).logits, stock(prompt).logits)
    assert replacements(model) == 0

    changed = []

    def check(router, inputs, outputs):
        """Against the same router without the rule."""
        *_, weights, ids = (each.flatten().tolist() for each in outputs)
        *_, own_weights, own_ids = (
            each.flatten().tolist() for each in type(router).forward(router, *inputs)
        )
        used, own = dict(zip(ids, weights)), dict(zip(own_ids, own_weights))
        assert len(used) == len(own)
        ratios = [used[each] / own[each] for each in used.keys() & own.keys()]
        assert max(ratios) / min(ratios) < 1.02
        if family.startswith("deepseek"):
            assert {each // 8 for each in used} == {each // 8 for each in own}
        changed.append(len(used.keys() - own.keys()))

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(check)
    for token in range(30):
        assert model(torch.tensor([[token]])).logits.isfinite().all()
    assert replacements(model) == sum(changed) > 0


@pytest.mark.parametrize(
    ("family", "router"),
    [("kolibri1", "Kolibri1TopKRouter"), ("deepseek_v4", "DeepseekV4HashRouter")],
)
def test_an_unknown_router_is_refused_by_name(tmp_path, family, router):
    """One adds its bias to the logits and not to the weights, and the other has no choice."""
    architectures.build(family).save_pretrained(tmp_path)
    with pytest.raises(understage.UnsupportedError, match=rf"layers\.\d.*\({router}\)"):
        load(tmp_path, prefer_resident="light")


def test_a_strength_that_was_not_measured_is_refused(tmp_path):
    with pytest.raises(understage.ConfigError, match="expected light, strong, or a number"):
        load(tiny_models.save("mixtral", tmp_path), prefer_resident=1)
