"""What the plug-in is told, what it refuses, and what it says."""

import copy
import gc
import re
import shlex

import pytest
import vllm
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

import host
import manual
import server_fixtures
import test_experts
import test_qwen
import understage


@pytest.fixture
def qwen(qwen_folders):
    return qwen_folders["bf16"]


def is_stock(model):
    layers = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    return layers and all(
        type(layer) is RoutedExperts and layer.w2_weight.any() for layer in layers
    )


def test_another_load_format_is_left_alone(granite_folder):
    host.load(host.configure(granite_folder))
    assert is_stock(host.load(host.configure(granite_folder, load_format="auto", nonsense=1)).model)


def test_a_draft_is_left_alone(granite_folder):
    config = host.configure(granite_folder)
    with set_current_vllm_config(config):
        assert is_stock(get_model(vllm_config=config, model_config=copy.copy(config.model_config)))


def test_a_draft_does_not_map_its_targets_tables(qwen, monkeypatch):
    def load_as_a_draft(loader, vllm_config, model_config, prefix):
        source = DefaultModelLoader.Source(model_config.model, None)
        return dict(loader._get_weights_iterator(source))

    monkeypatch.setattr("understage._adapters.large_files._LARGE_BYTES", 1)
    monkeypatch.setattr(DefaultModelLoader, "load_model", load_as_a_draft)
    config = host.configure(qwen)
    with set_current_vllm_config(config):
        weights = get_model(vllm_config=config, model_config=copy.copy(config.model_config))
    assert {".ngram_embedding.shard_" in name for name in weights} == {False, True}
    for name, tensor in weights.items():
        assert tensor.is_meta == (".ngram_embedding.shard_" in name), name


def test_the_commands_in_the_docs(qwen):
    page = "\n".join(manual.commands("vllm serve"))
    commands = re.findall(r"^vllm serve \S+ (.*)", page, re.MULTILINE)
    assert len(commands) >= 2
    for flags in commands:
        assert shlex.split(flags)[:2] == ["--load-format", "understage"]
        assert host.load(host.configure(qwen, flags, load_format="auto")).tables


def test_one_figure_covers_both_engines(qwen, log):
    loaded = host.load(host.configure(qwen, memory="64MiB"))
    assert loaded.tables.info.host_bytes + loaded.experts.info.host_bytes <= 64 << 20
    assert re.search(
        r"serving \d+ table rows .* and 64 experts, in \d+ MiB.*; 100% of the experts are in",
        log.text,
    )

    test_qwen.run_steps(loaded)
    layer = test_experts.layers_of(loaded)[-1]
    layer.forward_modular(*test_experts.random_step(layer, 1, 0))
    del loaded, layer
    gc.collect()
    assert re.search(r"0 of 3 experts were in memory; \d+ rows came .* read; stalled", log.text)


def test_the_figure_decides_the_slots(granite_folder):
    def slots(memory):
        engine = host.load(host.configure(granite_folder, memory=memory)).experts
        assert engine.info.host_bytes <= memory
        return engine.info.slot_pools[0].slots

    with_all = host.load(host.configure(granite_folder)).experts.info
    assert with_all.slot_pools[0].slots == 12
    assert 3 <= slots(with_all.host_bytes * 2 // 3) < 12


def test_only_the_tables(qwen):
    loaded = host.load(host.configure(qwen, experts=False, memory="32MiB"))
    assert is_stock(loaded.model)
    assert loaded.experts is None
    assert loaded.tables.info.slot_pools == ()
    assert loaded.tables.info.host_bytes <= 32 << 20


def test_only_the_experts(qwen):
    config = host.configure(qwen, tables=False)
    config.engram_config.disk_offload = True
    loaded = host.load(config)
    assert loaded.tables is None
    test_qwen.assert_same_steps(
        test_qwen.run_steps(loaded), test_qwen.run_steps(test_qwen.load_stock(qwen))
    )


def test_a_disk_cache(qwen, tmp_path):
    path = tmp_path / "rows.cache"
    settings = {"disk_cache": str(path), "disk_cache_size": "2MiB", "memory": "64MiB"}
    stock = test_qwen.run_steps(test_qwen.load_stock(qwen))
    served = []
    # An n-gram is stored once it has been seen twice.
    for _ in range(3):
        loaded = host.load(host.configure(qwen, **settings))
        test_qwen.assert_same_steps(test_qwen.run_steps(loaded), stock)
        served.append(loaded.tables.stats().rows_from_disk_cache)
        loaded.tables.close()
    assert served[0] == 0 < served[-1]
    assert path.stat().st_size <= 2 << 20


def test_a_configuration_file(qwen, tmp_path):
    path = tmp_path / "understage.toml"
    path.write_text(
        'pipeline = "inline"\n[rows]\ncache_mib = 1\n[experts]\nslots = 5\nrecord = "trace.jsonl"\n'
    )
    loaded = host.load(host.configure(qwen, config=str(path)))
    assert loaded.tables.info.pipeline == loaded.experts.info.pipeline == "inline"
    assert loaded.tables.info.cache_bytes <= 1 << 20
    assert {pool.slots for pool in loaded.experts.info.slot_pools} == {5}
    assert (tmp_path / "trace.jsonl").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memroy": 1}, r"unknown setting understage.memroy, expected one of \['memory'"),
        ({"memory": "lots"}, "memory is `lots`, expected bytes or a size"),
        ({"memory": True}, "understage.memory is True, expected bytes or a size"),
        ({"memory": "1MiB"}, r"1.0 MiB is given, expected at least \d+ MiB"),
        ({"slots": 0}, "understage.slots is 0, expected a positive integer"),
        ({"experts": "no"}, "understage.experts is 'no', expected true or false"),
        ({"experts": False, "tables": False}, "nothing in .* is served"),
        ({"experts": False, "slots": 4}, "slots .* are for experts, and none is served"),
        (
            {"tables": False, "disk_cache": "rows"},
            "disk_cache is set, but that is for tables, and none is served",
        ),
        ({"config": "absent.toml"}, "cannot read absent.toml"),
        ({"config": {"device": "cuda"}}, "device is set, but the plug-in chooses"),
        ({"config": {"rows": 3}}, "integer `3`, .* in `rows = 3`"),
        ({"config": {"io": {"raeder": "pread"}}}, "raeder"),
    ],
)
def test_bad_settings(qwen, settings, message):
    with pytest.raises((understage.ConfigError, understage.CapacityError), match=message):
        host.load(host.configure(qwen, **settings))


@pytest.mark.parametrize(
    ("section", "key", "value", "name"),
    [
        ("load_config", "safetensors_load_strategy", "eager", "--safetensors-load-strategy eager"),
        ("parallel_config", "pipeline_parallel_size", 2, "--pipeline-parallel-size"),
        ("parallel_config", "data_parallel_size", 2, "--data-parallel-size"),
        ("parallel_config", "enable_eplb", True, "--enable-eplb"),
        ("model_config", "enable_sleep_mode", True, "--enable-sleep-mode"),
        ("model_config", "quantization", "fp8", "--quantization fp8"),
        ("kernel_config", "moe_backend", "marlin", "--moe-backend marlin"),
        ("engram_config", "peer_group_size", 2, "peer_group_size"),
    ],
)
def test_modes_that_are_refused(qwen, section, key, value, name):
    config = host.configure(qwen)
    # On the CPU, vLLM's command line refuses or resets several of these itself.
    setattr(getattr(config, section), key, value)
    with pytest.raises(understage.UnsupportedError, match=name):
        host.load(config)


@pytest.mark.parametrize(
    ("settings", "is_breakable", "expected"),
    [
        ({}, True, "PIECEWISE"),
        ({}, False, "NONE"),
        ({"experts": False}, True, "FULL_AND_PIECEWISE"),
    ],
)
def test_the_mode_of_cuda_graphs(qwen, log, settings, is_breakable, expected):
    config = host.configure(qwen, **settings)
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config.compilation_config.use_breakable_cudagraph = is_breakable
    host.load(config)
    assert config.compilation_config.cudagraph_mode.name == expected
    assert (f"cudagraph_mode is {expected} instead" in log.text) == (not settings)


def test_another_version(granite_folder, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.0")
    with pytest.raises(understage.UnsupportedError, match=r"needs vLLM 0\.35, found 0\.36\.0"):
        host.load(host.configure(granite_folder))


def test_a_private_name_that_has_moved(granite_folder, monkeypatch):
    monkeypatch.delattr(RoutedExperts, "_get_quant_method")
    with pytest.raises(understage.UnsupportedError, match=r"needs vllm\..*Experts\._get_quant_met"):
        host.load(host.configure(granite_folder))


def test_another_plug_in_has_the_layer(granite_folder, monkeypatch):
    monkeypatch.setitem(op_registry_oot, "RoutedExperts", type("Theirs", (RoutedExperts,), {}))
    with pytest.raises(understage.UnsupportedError, match="RoutedExperts with Theirs"):
        host.load(host.configure(granite_folder))


def test_a_reload_is_refused(granite_folder):
    loaded = host.load(host.configure(granite_folder))
    with pytest.raises(understage.UnsupportedError, match="cannot reload"):
        loaded.loader.reload_model(loaded.config, loaded.config.model_config, loaded.model)


def test_torch_and_transformers_are_those_that_it_pins():
    server_fixtures.assert_pins_are_met("vllm")
