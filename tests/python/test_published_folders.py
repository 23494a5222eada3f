"""Folders with the quirks of published ones. Each part is served exactly, or gets a note."""

import json

import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu
from safetensors.numpy import save_file

import bundled
import expert_files as storage
from cli import assert_same
from engram_files import Official
from expert_files import EXPERTS, FFN, FUSED, HIDDEN, check_served, expert_tensors
from qwen_files import INDEX, Qwen, changed, module_name, save_folder

FILE = "model.safetensors"
LAYERS = [1, 2]
QWEN = Qwen.random(ngram_vocab_size_base=50)
TABLE = f"{module_name(1)}.ngram_embedding"


def model(form=storage.plain, module="mlp.experts", seed=0, **options):
    """Tensors, and each layer's bank as [expert, byte]."""
    tensors, banks = {}, {}
    for layer in LAYERS:
        own, planes = expert_tensors(
            f"model.layers.{layer}.{module}", form, seed=seed + layer, **options
        )
        tensors.update(own)
        banks[layer] = np.hstack(list(planes.values()))
    return tensors, banks


def awq(rows, columns, weight=None):
    return [
        (".qweight", "", np.int32, weight or (columns, rows // 8)),
        (".scales", "_scale", np.float16, (columns // 32, rows)),
        (".qzeros", "_zero_point", np.int32, (columns // 32, rows // 8)),
    ]


def gptq(rows, columns):
    return [
        *awq(rows, columns, (columns // 8, rows)),
        (".g_idx", "_group_index", np.int32, (columns,)),
    ]


def asymmetric(rows, columns):
    return [
        (".weight_packed", "", np.int32, (rows, columns // 8)),
        (".weight_scale", "_scale", bfloat16, (rows, columns // 32)),
        (".weight_zero_point", "_zero_point", np.int32, (rows // 8, columns // 32)),
    ]


def inkling_nvfp4(rows, columns):
    return [
        ("", "", np.uint8, (rows, columns // 2)),
        (".scale", "_scale", float8_e4m3fn, (rows, columns // 16)),
        (".scale2", "_scale_2", np.float32, ()),
    ]


INKLING = {"sizes": FUSED, "names": {"gate_up": "w13_weight", "down": "w2_weight"}, "fused": True}
JETMOE = {
    "sizes": FUSED,
    "names": {"gate_up": "input_linear", "down": "output_linear"},
    "fused": True,
}
UNGATED = {"sizes": {"up": (FFN, HIDDEN), "down": (HIDDEN, FFN)}, "fused": True}
FORMS = {
    "awq": {"form": awq},
    "gptq": {"form": gptq},
    "zero points": {"form": asymmetric},
    "inkling": {"form": storage.bare, **INKLING},
    "inkling nvfp4": {"form": inkling_nvfp4, **INKLING},
    "step": {"module": "moe", "fused": True},
    "ergo": {"form": storage.transposed, "module": "feed_forward", **UNGATED},
    "jetmoe": {"module": "mlp", **JETMOE},
}


@pytest.mark.parametrize("name", FORMS)
def test_experts_are_served_beside_what_only_looks_like_them(cli, tmp_path, name):
    tensors, banks = model(**FORMS[name])
    attention, _ = model(module="self_attention.experts", **JETMOE)
    dense = {
        f"model.layers.0.{module}.{projection}_proj.weight": np.ones((8, 8), bfloat16)
        for module in ("block_sparse_moe", "feed_forward", "moe")
        for projection in ("gate", "up", "down")
    }
    folder = save_folder(tmp_path, {}, {**tensors, **attention, **dense})
    check_served(cli, folder, banks)
    report = cli.report("inspect", folder)
    assert ({each["name"] for each in report["external_tensors"]}, report["notes"]) == (
        {*tensors},
        [],
    )


def test_a_layer_in_a_missing_file_does_not_pass_for_a_dense_one(cli, tmp_path):
    tensors, _ = model(**FORMS["step"])
    save_folder(tmp_path, {}, tensors, files=2)
    homes = {name: "first" if ".1." in name else "gone" for name in tensors}
    save_file(tensors, tmp_path / "first")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": homes}))
    cli.assert_refused(tmp_path, "gone", "layers.2.moe")


def test_another_packing_of_awq_gets_a_note(cli, tmp_path):
    tensors, _ = model(lambda rows, columns: awq(rows, columns, (rows // 4, columns // 3)))
    folder = save_folder(tmp_path, QWEN.config_json(), {**QWEN.tensors(), **tensors})
    assert "qweight" in cli.note(folder, tables=1, layers=[])


@pytest.mark.parametrize("per_layer", [[0, EXPERTS, 7], {"1": EXPERTS, "2": 7}])
def test_a_count_for_each_layer(cli, tmp_path, per_layer):
    tensors, banks = model()
    kept = {k: v for k, v in tensors.items() if ".2.mlp" not in k or int(k.split(".")[5]) < 7}
    config = {"n_routed_experts": EXPERTS, "n_routed_experts_per_layer": per_layer}
    folder = save_folder(tmp_path / "model", config, kept)
    routing = np.array([[[EXPERTS - 1], [6]], [[0], [1]]])
    served, _ = cli.replay(folder, storage.save_trace(tmp_path / "trace", routing), slots=1)
    assert_same(served, storage.served(banks, routing))
    cli.out.unlink()
    save_folder(folder, {"n_routed_experts": EXPERTS}, kept)
    cli.assert_refused(folder, "layers.2.mlp.experts.7")


@pytest.mark.parametrize("count", [7, [7, 4]])
def test_ernies_vision_experts_are_left_to_the_application(cli, tmp_path, count):
    tensors, banks = model()
    narrow, _ = model(sizes={"gate": (8, HIDDEN), "up": (8, HIDDEN), "down": (HIDDEN, 8)})
    vision = {name: tensor for name, tensor in narrow.items() if int(name.split(".")[5]) >= 7}
    config = {
        "model_type": "ernie4_5_moe_vl",
        "moe_num_experts": count,
        "moe_intermediate_size": [FFN, 8],
    }
    folder = save_folder(tmp_path, config, {**tensors, **vision})
    check_served(cli, folder, {layer: bank[:7] for layer, bank in banks.items()})
    assert set(cli.report("inspect", folder)["companion_tensors"]) == vision.keys()


def test_a_folder_that_was_saved_twice_gives_what_transformers_loads(cli, tmp_path):
    (sharded, sharded_banks), (single, single_banks) = model(), model(seed=10)
    save_folder(tmp_path, {}, sharded, files=2)
    check_served(cli, save_folder(tmp_path, {}, single), single_banks)
    check_served(cli, save_folder(tmp_path, {"transformers_weights": INDEX}, single), sharded_banks)
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    check_served(cli, save_folder(tmp_path, {}, single), single_banks)
    cli.succeed("verify", tmp_path)


def test_the_index_decides_between_duplicates(cli, tmp_path):
    (old, _), (new, banks) = model(seed=10), model()
    overlay = {name: tensor for name, tensor in new.items() if "down" in name}
    save_file({**new, **{name: old[name] for name in overlay}}, tmp_path / "z")
    save_file(overlay, tmp_path / "a")
    homes = {name: "a" if name in overlay else "z" for name in new}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": homes}))
    (tmp_path / "config.json").write_text("{}")
    check_served(cli, tmp_path, banks)


def without_table():
    return {name: None for name in QWEN.tensors() if TABLE in name}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{TABLE}.weight_zero_point": np.ones(1, np.int8)}, "weight_zero_point"),
        ({f"{TABLE}.bias": np.ones(160, bfloat16)}, "bias"),
        ({**without_table(), f"{TABLE}.weight": np.ones((1408, 160), np.int8)}, "weight is I8"),
        ({**without_table(), f"{TABLE}.trellis": np.ones((4, 4), np.int16)}, "trellis"),
        (without_table(), "*"),
    ],
)
def test_a_table_in_another_form_leaves_the_experts(cli, tmp_path, changes, named):
    folder = save_folder(
        tmp_path, QWEN.config_json(), changed({**QWEN.tensors(), **model()[0]}, changes)
    )
    assert f"ngram_embedding.{named}" in cli.note(folder, tables=0, layers=LAYERS)


def test_a_scale_beside_a_plain_table_is_not_ignored(cli, tmp_path):
    plain = Qwen.random(fp8=False, ngram_vocab_size_base=50)
    tensors = {**plain.tensors(), f"{TABLE}.weight_scale": np.ones(1, bfloat16)}
    cli.assert_refused(save_folder(tmp_path, plain.config_json(), tensors), f"{TABLE}.weight_scale")


def engram_with(convert):
    """`convert(codes, scales)` gives each layer's tensors. Returns the model and their values."""
    official = Official.random()
    values = {}
    for layer in official.model.constants:
        module = f"layers.{layer}.engram.embed"
        stored = [official.tensors.pop(f"{module}.{name}") for name in ("weight", "scale")]
        tensors, values[layer] = convert(*(each.view(np.uint8) for each in stored))
        official.tensors.update({f"{module}.{name}": each for name, each in tensors.items()})
    return official, values


def fp4(codes):
    packed = codes[:, :128].copy()
    nibbles = np.stack([packed & 15, packed >> 4], axis=2).reshape(len(codes), -1)
    return packed, nibbles.view(float4_e2m1fn).astype(np.float32)


def mxfp4(codes, scales):
    packed, values = fp4(codes)
    scales = (scales % 200).view(float8_e8m0fnu)
    return {"weight": packed.view(np.int8), "scale": scales}, values * scales.astype(
        np.float32
    ).repeat(32, 1)


def nvfp4(codes, _scales):
    packed, values = fp4(codes)
    scales, scale_2 = codes[:, -16:].copy().view(float8_e4m3fn), np.array(0.013, np.float32)
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": scale_2}
    return tensors, values * (scales.astype(np.float32) * scale_2).repeat(16, 1)


def quark(codes, scales):
    scales = scales % 50 + 100
    values = np.ldexp(
        codes.view(float8_e4m3fn).astype(np.float32), scales.astype(int).repeat(32, 1) - 127
    )
    return {"weight": codes.view(float8_e4m3fn), "weight_scale": scales}, values


@pytest.mark.parametrize("convert", [mxfp4, nvfp4, quark])
def test_engram_repacked(any_cli, tmp_path, convert):
    official, values = engram_with(convert)
    tokens = bundled.prose(40, len(official.model.token_map))
    expected = np.stack(
        [own[official.model.row_ids(layer, tokens)] for layer, own in values.items()], 1
    )
    assert_same(
        any_cli.gather(official.save(tmp_path), tokens, dtype="f32")[0], expected.view(np.uint32)
    )


def test_engram_in_int4_leaves_the_experts(cli, tmp_path):
    official, _ = engram_with(
        lambda codes, scales: ({"weight": fp4(codes)[0], "scale": scales.astype(np.float16)}, 0)
    )
    official.tensors.update(model()[0])
    assert "engram.embed.scale is F16" in cli.note(official.save(tmp_path), tables=0, layers=LAYERS)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("model.ngram_embeddings.embedders.0.weight", {}),
        (
            "model.layers.1.engram_layer.multi_head_embedding.embedding.weight",
            {"engram_layer_ids": [2]},
        ),
        ("model.embed_tokens_per_layer.embedding_quantized", {}),
    ],
)
def test_any_other_table_gets_a_note(cli, tmp_path, name, config):
    folder = save_folder(tmp_path, config, {**model()[0], name: np.ones((64, 8), bfloat16)})
    assert name in cli.note(folder, tables=0, layers=LAYERS)


@pytest.mark.parametrize("name", ["model-00002-of-00002.safetensors", INDEX, "model.gguf"])
@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"version https://git-lfs.github.com/spec/v1\nsize 5\n", "Git LFS pointer"),
        (bytes(99), "zeros"),
    ],
    ids=["pointer", "zeros"],
)
def test_a_file_that_was_never_fetched(cli, tmp_path, name, content, phrase):
    (save_folder(tmp_path, {}, model(**FORMS["step"])[0], files=2) / name).write_bytes(content)
    phrase = "expected UTF-8 JSON" if (name, phrase) == (INDEX, "zeros") else phrase
    cli.assert_refused(tmp_path / name if name.endswith("gguf") else tmp_path, name, phrase)


@pytest.mark.parametrize(
    "unfinished",
    [
        "snapshots/1/model-00002-of-00002.safetensors.part",
        "snapshots/1/.cache/huggingface/download/x.incomplete",
        "blobs/x.incomplete",
    ],
)
def test_a_download_in_progress(cli, tmp_path, unfinished):
    folder = save_folder(tmp_path / "snapshots/1", {}, model()[0], files=2)
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert "in progress" not in cli.refusal("inspect", folder)
    (tmp_path / unfinished).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / unfinished).touch()
    cli.assert_refused(folder, "model-00002-of-00002.safetensors", "still in progress")
