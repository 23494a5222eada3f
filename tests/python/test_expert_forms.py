"""`replay` on experts under every naming, with their scale planes."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from ml_dtypes import bfloat16

import expert_files as storage
import gguf_files
from expert_files import (
    EXPERTS,
    FUSED,
    PROJECTIONS,
    TOP_K,
    W_NAMES,
    check_served,
    expert_tensors,
    gguf_name,
)
from qwen_files import Qwen, save_folder

LAYERS = (2, 10)
MLP = "model.layers.{}.mlp.experts"
NESTED = "model.language_model.layers.{}"
AS_FUSED = {"sizes": FUSED, "fused": True}
UNGATED = {name: PROJECTIONS[name] for name in ("up", "down")}
FORMS = {
    "qwen3": (MLP, storage.plain, {}),
    "block fp8": (f"{NESTED}.mlp.experts", storage.block_fp8, {}),
    "fp8 by row": (MLP, storage.row_fp8, {}),
    "nvfp4": (MLP, storage.nvfp4, {}),
    "compressed-tensors": (MLP, storage.compressed_nvfp4, {}),
    "mixtral": ("model.layers.{}.block_sparse_moe.experts", storage.plain, {"names": W_NAMES}),
    "deepseek v4.1": ("layers.{}.ffn.experts", storage.deepseek_fp4, {"names": W_NAMES}),
    "nemotron-h": ("backbone.layers.{}.mixer.experts", storage.plain, {"sizes": UNGATED}),
    "qwen3.5": (f"{NESTED}.mlp.experts", storage.bare, AS_FUSED),
    "fused fp8": (MLP, storage.fused_fp8, AS_FUSED),
    "gemma 4": (f"{NESTED}.experts", storage.bare, AS_FUSED),
    "llama 4": (
        "language_model.model.layers.{}.feed_forward.experts",
        storage.transposed,
        AS_FUSED,
    ),
    "gpt-oss": (MLP, storage.gpt_oss, AS_FUSED),
}


def model(form, layers=LAYERS):
    """All tensors, and each layer's planes."""
    module, stored_as, options = FORMS[form]
    tensors, planes = {}, {}
    for layer in layers:
        made, planes[layer] = expert_tensors(module.format(layer), stored_as, seed=layer, **options)
        tensors.update(made)
    return tensors, planes


def check(cli, folder, planes):
    check_served(
        cli, folder, {layer: np.hstack([*each.values()]) for layer, each in planes.items()}
    )
    report = cli.report("inspect", folder)
    names = {
        bank["layer"]: [plane["name"] for plane in bank["planes"]] for bank in report["experts"]
    }
    assert names == {layer: list(each) for layer, each in planes.items()}
    return report


@pytest.mark.parametrize("form", FORMS)
def test_each_form(cli, tmp_path, form):
    tensors, planes = model(form)
    folder = save_folder(tmp_path, {"num_experts": EXPERTS}, tensors, files=3)
    assert check(cli, folder, planes)["notes"] == []


def test_shared_dense_and_draft_experts_are_left_out(cli, tmp_path):
    tensors, planes = model("qwen3")
    for name in [
        "model.layers.0.mlp.gate_proj.weight",
        "model.layers.2.mlp.gate.weight",
        "model.layers.2.mlp.experts.e_score_correction_bias",
        "model.layers.2.mlp.experts.0.up_proj.bias",
        "model.layers.2.mlp.shared_expert.up_proj.weight",
        "model.layers.2.mlp.shared_experts.up_proj.weight",
        "model.layers.11.mlp.experts.0.up_proj.weight",
        "mtp.layers.2.mlp.experts.0.up_proj.qweight",
        "mtp.0.ffn.experts.0.w1.weight",
    ]:
        tensors[name] = np.ones((3, 3), bfloat16)
    folder = save_folder(tmp_path, {"num_hidden_layers": 11}, tensors)
    assert check(cli, folder, planes)["notes"] == []


def test_scales_that_not_every_expert_has_stay_with_the_host(cli, tmp_path):
    tensors, planes = model("nvfp4", layers=[0])
    del tensors["model.layers.0.mlp.experts.4.up_proj.input_scale"], planes[0]["up_input_scale"]
    fused, planes[1] = expert_tensors(MLP.format(1), storage.fused_fp8, **AS_FUSED)
    fused["model.layers.1.mlp.experts.down_proj_input_scale"] = np.ones((), np.float32)
    check(cli, save_folder(tmp_path, {}, {**tensors, **fused}), planes)


@pytest.mark.parametrize(
    "config",
    [
        {"num_experts_per_tok": TOP_K},
        {"num_experts_per_token": TOP_K},
        {"experts_per_token": TOP_K},
        {"n_activated_experts": TOP_K},
        {"moe_k": TOP_K},
        {"moe_topk": [1, TOP_K]},
        {"text_config": {"top_k_experts": TOP_K, "top_k": 50}},
        {"text_config": {}, "num_experts_per_tok": TOP_K},
    ],
    ids=str,
)
def test_top_k_under_each_key(cli, tmp_path, config):
    folder = save_folder(tmp_path, config, model("qwen3.5", layers=[0])[0])
    assert cli.report("inspect", folder)["experts"][0]["top_k"] == TOP_K


def test_deepseek_without_tables_still_requires_direct_io(cli, tmp_path):
    folder = save_folder(tmp_path, {"model_type": "deepseek_v41"}, model("deepseek v4.1")[0])
    assert cli.report("inspect", folder)["requires_direct_io"] is True


@pytest.mark.parametrize(
    ("name", "layers", "reason"),
    [
        ("model.layers.2.mlp.experts.0.up_proj.qzeros", [], "is unknown"),
        ("model.layers.3.mlp.experts.w123_weight", [], "is unknown"),
        ("model.layers.3.mlp.switch_mlp.up_proj.weight", [], "is unknown"),
        ("other.layers.2.mlp.experts.down_proj", [], "under both"),
        ("talker.layers.2.mlp.experts.down_proj", list(LAYERS), "no layer of the language model"),
    ],
)
def test_an_unknown_form_gets_a_note(cli, tmp_path, name, layers, reason):
    qwen = Qwen.random(ngram_vocab_size_base=50)
    tensors = {**qwen.tensors(), **model("qwen3")[0], name: np.ones((2, 2, 2), np.int32)}
    report = cli.report("inspect", save_folder(tmp_path, qwen.config_json(), tensors))
    assert (len(report["tables"]), [bank["layer"] for bank in report["experts"]]) == (1, layers)
    [note] = report["notes"]
    assert reason in note
    assert name.rpartition(".")[0] in note


def test_gguf_with_a_tensor_for_each_expert(cli, tmp_path):
    tensors, planes = {}, []
    for seed, (name, (rows, columns)) in enumerate(PROJECTIONS.items()):
        stored = gguf_files.random_rows(Type.Q4_0, EXPERTS * rows, columns, seed)
        planes.append(stored.reshape(EXPERTS, -1))
        for expert, each in enumerate(np.split(stored, EXPERTS)):
            tensors[f"blk.0.ffn_{name}.{expert}.weight"] = (each, Type.Q4_0)
    [path] = gguf_files.save(tmp_path / "model.gguf", "llama", {"expert_count": EXPERTS}, tensors)
    check_served(cli, path, {0: np.hstack(planes)})


def test_gguf_chunk_and_draft_experts_are_not_routed(cli, tmp_path):
    rng = np.random.default_rng(0)
    tensors = {}
    for name, size in PROJECTIONS.items():
        for layer in (0, 1):
            tensors[gguf_name(layer, name)] = rng.random((8, *size), np.float32)
        tensors[f"blk.0.ffn_{name}_chexps.weight"] = rng.random((2, *size), np.float32)
    tensors["blk.0.ffn_norm_exps.weight"] = np.ones(4, np.float32)
    tensors["blk.1.nextn.enorm.weight"] = np.ones(4, np.float32)
    keys = {"experts_per_group": 4, "block_count": 2, "nextn_predict_layers": 1}
    [path] = gguf_files.save(tmp_path / "model.gguf", "grovemoe", keys, tensors)
    check_served(cli, path, {0: storage.gguf_banks(path)[0]})
    assert [bank["layer"] for bank in cli.report("inspect", path)["experts"]] == [0]
