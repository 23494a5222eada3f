"""Served models compute what stock transformers does, bit for bit."""

import gc
import importlib
import logging
import re
import types
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest

import bundled
import tiny_models
import understage
from support import TOKENS, WITH_HELPERS, assert_bits
from tiny_models import FAMILIES, VOCABULARY

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def torch():
    return importlib.import_module("torch")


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
        ("granitemoe", {}, "auto"),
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
    model = load(folder, engine_config={"io": {"check_download": False}})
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
        return sum(pool.slots for pool in understage.transformers.engine_of(model).info.slot_pools)

    # The four layers share their slots.
    assert slots() == 4 * 16
    assert 4 * 5 <= slots(engine_config={"experts": {"slots": 5}}, policy="lru") < 4 * 6
    most = slots(cache_mib=1) // 4
    with pytest.raises(understage.CapacityError):
        slots(cache_mib=1, slots=most + 1)


def test_a_context_that_cannot_fit_is_refused_before_it_is_computed(saved, torch):
    figure = understage._native._resident_bytes() + (400 << 20)
    model = understage.transformers.load(saved("mixtral"), memory=figure)
    with pytest.raises(understage.CapacityError, match=r"expected at least .* this request needs"):
        model(torch.zeros(4096, 512, dtype=torch.long))
    assert understage.transformers.engine_of(model).stats().expert_requests == 0
    assert model(torch.zeros(1, 64, dtype=torch.long)).logits.isfinite().all()


@pytest.mark.parametrize("option", ["memory", "max_memory"])
def test_too_little_memory_is_refused_with_a_figure_that_is_enough(saved, caplog, option):
    def load_in(size):
        given = size if option == "memory" else {"cpu": size, "disk": "1TB"}
        return understage.transformers.load(saved("mixtral"), **{option: given})

    with pytest.raises(understage.CapacityError, match=r"100\.0 MiB is given") as refusal:
        load_in("100MiB")
    [enough] = re.findall(r"at least (\d+ MiB)", str(refusal.value))
    with caplog.at_level(logging.INFO, "understage"):
        load_in(enough)
    assert re.search(
        r"serving .*: \d+% of the experts are in memory \(.* of .*\); of ", caplog.text
    )
    with pytest.raises(understage.ConfigError, match="max_memory"):
        understage.transformers.load(saved("mixtral"), max_memory={0: "8GiB"})


@pytest.mark.parametrize("slots", [2, 5])
def test_any_number_of_threads_generate_at_once(torch, saved, slots):
    def generate(model, number):
        tokens = prompts(torch, 10 + 5 * number)[:1]
        with torch.inference_mode(number % 2 == 0):
            return model.generate(tokens, max_new_tokens=6, min_new_tokens=6).tolist()

    folder = saved("mixtral")
    stock = tiny_models.stock(folder, dtype="float16")
    model = load(folder, slots=slots, dtype="float16")
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(partial(generate, model), range(8)))
    assert found == [generate(stock, number) for number in range(8)]


def test_dropping_the_model_logs_its_totals(torch, saved, caplog):
    model = load(saved("mixtral"))
    with torch.no_grad():
        model(input_ids=prompts(torch)[:1, :1])
    with caplog.at_level(logging.INFO, "understage"):
        del model
        gc.collect()
    assert "0 of 6 experts were in memory" in caplog.text


def test_what_would_silently_go_wrong_is_refused(torch, saved, tmp_path):
    model = load(saved("mixtral"))
    with pytest.raises(understage.UnsupportedError, match="backward"):
        model(input_ids=prompts(torch)).logits.sum().backward()
    with pytest.raises(understage.UnsupportedError, match="would lack them"):
        model.save_pretrained(tmp_path)
    with pytest.raises(understage.UnsupportedError, match="no other implementation"):
        model.set_experts_implementation("eager")
    with pytest.raises(understage.ConfigError, match="leaves out layer 1"):
        load(saved("mixtral"), engine_config={"experts": {"layers": [0, 2]}})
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
        (len, {"model_type": "unheard_of"}, "model_type unheard_of is not supported"),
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
    with pytest.raises(BufferError, match="gradient"):
        engine.gather([1], out=torch.zeros(1, 2, 16, 160, requires_grad=True))


def test_a_disk_cache_serves_the_next_load(torch, saved, tmp_path):
    tokens = prompts(torch)
    expected = tiny_models.stock(saved("qwen4_exp"))(input_ids=tokens).logits
    config = {"rows": {"disk_cache": tmp_path / "cache", "disk_cache_size": "8MiB"}}
    for is_filled in False, True:
        model = load(saved("qwen4_exp"), engine_config=config)
        assert torch.equal(model(input_ids=tokens).logits, expected)
        with understage.transformers.engine_of(model) as engine:
            assert (engine.stats().rows_from_disk_cache > 0) == is_filled


@pytest.mark.parametrize("is_integrated", [True, False])
def test_an_integrated_gpu_gets_slots_from_the_hosts_memory(torch, monkeypatch, is_integrated):
    from understage.transformers._memory import free_bytes

    # A full page cache leaves the driver of an integrated GPU next to nothing to report.
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 20, 1 << 37))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    gpu = torch.device("cuda:1")
    properties = types.SimpleNamespace(is_integrated=int(is_integrated))
    monkeypatch.setattr(torch.cuda, "get_device_properties", {gpu: properties}.get)
    assert (free_bytes(gpu) > 1 << 20) == is_integrated


def test_a_warning_of_the_opening_is_shown_once(run_python, saved):
    script = """
import io, sys, understage, seccomp
load = understage.transformers.load
seccomp.deny_io_uring()
sys.stderr = io.StringIO()
load(sys.argv[1], slots=4)
print(sys.stderr.getvalue())
"""
    assert (
        run_python("-c", script, saved("mixtral"), env=WITH_HELPERS).count(
            "io_uring is missing or denied"
        )
        == 1
    )
