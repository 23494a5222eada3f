"""Served models compute what stock transformers does, bit for bit."""

import json
import logging
from functools import cache

import pytest

import bundled
import tiny_models
import understage
from support import TOKENS, assert_bits
from tiny_models import FAMILIES, VOCABULARY

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family, **options):
        return tiny_models.save(family, tmp_path_factory.mktemp(family), **options)

    return save


def load(folder, **options):
    return understage.transformers.load(folder, **{"slots": 4, **options})


def prompts(torch, length=20):
    return torch.tensor(bundled.prose(2 * length, VOCABULARY)).view(2, length)


def assert_same_logits(torch, model, stock):
    """In a prefill with more experts than slots, then in each step of a cached decode."""
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True}
    for tokens in (prompts(torch, 50), prompts(torch)[:1]):
        assert torch.equal(model(input_ids=tokens).logits, stock(input_ids=tokens).logits)
        found, expected = (
            torch.stack(each.generate(tokens, return_dict_in_generate=True, **options).logits)
            for each in (model, stock)
        )
        assert expected.isfinite().all()
        assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("family", "save_options", "dtype"),
    [
        *((family, {}, "bfloat16") for family in (*FAMILIES, "qwen4_exp_text")),
        ("qwen4_exp", {"save_original_format": False}, "float32"),
        ("mixtral", {"max_shard_size": "200KB"}, "float16"),
    ],
)
def test_logits(torch, saved, caplog, monkeypatch, family, save_options, dtype):
    folder = saved(family, **save_options)
    stock = tiny_models.stock(folder, dtype=dtype)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    model = load(folder, dtype=dtype)
    assert "REPORT" not in caplog.text
    assert type(model) is type(stock)
    left_out = stock.state_dict().keys() - model.state_dict().keys()
    assert left_out == {
        name for name in stock.state_dict() if ".experts." in name or ".ngram_embedding." in name
    }
    assert_same_logits(torch, model, stock)
    stats = understage.transformers.engine_of(model).stats()
    assert 0 < stats.expert_misses < stats.expert_requests


def test_fp8_form_equals_stock_on_its_dequantised_weights(torch, saved, tmp_path):
    fp8, plain = tiny_models.to_fp8(saved("qwen4_exp"), tmp_path)
    model = load(fp8)
    checkpoint = understage.transformers.engine_of(model).checkpoint
    assert checkpoint.tables[0].encoding == "e4m3"
    assert checkpoint.expert_banks[0].planes[0].encoding == "F8_E4M3"
    assert_same_logits(torch, model, tiny_models.stock(plain))


def test_a_table_of_the_published_size(torch, tmp_path):
    tokens = bundled.prose(30, 248_000)
    folder, reference = tiny_models.with_published_table(tmp_path, tokens)
    model = load(folder)
    rows = []
    embedding = model.model.language_model.layers[1].ple.ple_embedding
    embedding.register_forward_hook(lambda _module, _inputs, output: rows.append(output))
    model(input_ids=torch.tensor(tokens[None]))
    assert_bits(rows[0].view(torch.uint16).view(30, 1, 16, 160), reference.expected(tokens))


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_moe"])
@pytest.mark.parametrize("way", ["padded batch", "beams", "assisted", "sampled"])
def test_generate(torch, saved, family, way):
    tokens = prompts(torch)
    mask = torch.ones(2, 20, dtype=torch.long)
    mask[0, :7] = 0
    options = {"input_ids": tokens, "attention_mask": mask, "max_new_tokens": 8, "pad_token_id": 0}
    if way == "beams":
        options.update(num_beams=3, num_return_sequences=2)
    elif way == "assisted":
        drafter = load(saved(family, seed=1))
        drafter.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
        options.update(input_ids=tokens[1:], attention_mask=mask[1:], assistant_model=drafter)
    elif way == "sampled":
        options.update(do_sample=True)

    def generate(model):
        torch.manual_seed(1)
        return model.generate(**options).tolist()

    assert generate(load(saved(family), slots=2)) == generate(tiny_models.stock(saved(family)))


def test_choice_of_slots(saved):
    def slots(**options):
        model = understage.transformers.load(saved("qwen4_exp"), **options)
        return understage.transformers.engine_of(model).slot_arrays(0)["down"].shape[0]

    assert slots() == 16
    assert slots(engine_config={"experts": {"slots": 5}}, policy="lru") == 5
    most = slots(cache_mib=1)
    with pytest.raises(understage.CapacityError):
        slots(cache_mib=1, slots=most + 1)


def test_what_would_silently_go_wrong_is_refused(torch, saved, tmp_path):
    model = load(saved("mixtral"))
    with pytest.raises(understage.UnsupportedError, match="backward"):
        model(input_ids=prompts(torch)).logits.sum().backward()
    with pytest.raises(understage.UnsupportedError, match="would lack them"):
        model.save_pretrained(tmp_path)
    with pytest.raises(understage.ConfigError, match="experts_implementation"):
        load(saved("mixtral"), experts_implementation="eager")
    with pytest.raises(understage.CheckpointError, match=r"absent/config\.json"):
        load(tmp_path / "absent")


def retype_experts(tensors):
    import torch

    tensors.update({k: v.to(torch.float8_e5m2) for k, v in tensors.items() if ".experts." in k})


def drop_a_layer_of_experts(tensors):
    for name in [name for name in tensors if "layers.1." in name and ".experts." in name]:
        del tensors[name]


@pytest.mark.parametrize(
    ("edit", "config", "message"),
    [
        (len, {"model_type": "olmoe"}, "model_type olmoe is not supported"),
        (len, {"quantization_config": {"quant_method": "awq"}}, "quant_method awq"),
        (len, {"intermediate_size": 64}, "intermediate_size|model expects"),
        (retype_experts, {}, "F8_E5M2"),
        (drop_a_layer_of_experts, {}, r"layers?.1"),
    ],
)
def test_other_checkpoints_are_refused_by_name(saved, tmp_path, edit, config, message):
    folder = tiny_models.rewrite(saved("mixtral"), tmp_path / "model", edit, **config)
    with pytest.raises(understage.CheckpointError, match=message):
        load(folder)


def test_torch_shares_results_and_takes_rows_in_place(torch, qwen, qwen_folder):
    engine = understage.open(qwen_folder)
    expected = qwen.expected(TOKENS)
    rows = engine.gather(torch.tensor(TOKENS), dtype="bf16")
    tensor = torch.from_dlpack(rows)
    assert (tensor.dtype, tensor.data_ptr()) == (torch.bfloat16, rows.address)
    assert_bits(tensor.view(torch.uint16), expected)
    out = torch.zeros(300, 3, 16, 160, dtype=torch.bfloat16)
    engine.gather(TOKENS, mask=torch.ones(300, dtype=torch.bool), out=out[:, 1:])
    assert_bits(out[:, 1:].view(torch.uint16), expected)
    assert not out[:, 0].any()


def test_granite_generates_the_stock_tokens_in_a_gigabyte_less(run_python):
    tool = bundled.ROOT / "tools/bench_generate.py"
    options = ["--ways", "stock", "understage", "--slots", 12, "--tokens", 4, "--json"]
    stock, served = json.loads(run_python(tool, *options)).values()
    assert len(stock["tokens"]) == 5
    assert served["tokens"] == stock["tokens"]
    assert served["peak_rss"] <= stock["peak_rss"] - 1e9


def test_example(run_python):
    example = bundled.ROOT / "bindings/python/examples/generate.py"
    output = run_python(example, "In one word: what is the capital of France?", "--tokens", 3)
    assert "Paris" in output
    assert "expert hits" in output.splitlines()[-1]
