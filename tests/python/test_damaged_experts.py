"""Each refusal of a layer's experts names the tensor, with expected and actual."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import expert_files as storage
import gguf_files
from expert_files import EXPERTS, FUSED, PROJECTIONS, W_NAMES, expert_tensors
from qwen_files import changed, save_folder

MODULE = "model.layers.1.mlp.experts"
AS_FUSED = {"sizes": FUSED, "fused": True}


def weights(*shape, dtype=bfloat16):
    return np.zeros(shape, dtype)


def each(member, tensor):
    return {f"{expert}.{member}": tensor for expert in range(EXPERTS)}


FAULTS = {
    "one tensor": (storage.plain, {}, {"4.up_proj.weight": None}, ".4.up_proj.weight is missing"),
    "last expert": (
        storage.plain,
        {},
        {f"10.{name}_proj.weight": None for name in PROJECTIONS},
        ".10.gate_proj.weight is missing",
    ),
    "far expert": (
        storage.plain,
        {},
        {f"{2**32 - 1}.up_proj.weight": weights(64, 96)},
        ".11.gate_proj.weight is missing",
    ),
    "projection": (
        storage.plain,
        {"names": W_NAMES},
        each("w2.weight", None),
        ".0.w2.weight is missing",
    ),
    "gate": (storage.plain, {}, each("gate_proj.weight", None), ".0.gate_proj.weight is missing"),
    "duplicate": (storage.plain, {}, {"04.up_proj.weight": weights(64, 96)}, "is a duplicate of"),
    "odd shape": (
        storage.plain,
        {},
        {"4.up_proj.weight": weights(96, 64)},
        f".4.up_proj.weight is BF16 [96, 64], expected BF16 [64, 96] as in {MODULE}.0.up_proj",
    ),
    "odd dtype": (
        storage.plain,
        {},
        {"4.up_proj.weight": weights(64, 96, dtype=np.float16)},
        ".4.up_proj.weight is F16 [64, 96], expected BF16",
    ),
    "vector": (
        storage.plain,
        {},
        each("up_proj.weight", weights(9)),
        "expected a shape [rows, columns]",
    ),
    "empty": (
        storage.plain,
        {},
        each("up_proj.weight", weights(0, 96)),
        "expected a positive shape",
    ),
    "narrow up": (
        storage.plain,
        {},
        each("up_proj.weight", weights(32, 96)),
        ".0.up_proj.weight has experts of shape [32, 96], expected 64 rows of 96 values",
    ),
    "packed differently": (
        storage.deepseek_fp4,
        {},
        each("down_proj.weight", weights(96, 64, dtype=np.int8)),
        f"to match [96, 64] of {MODULE}.0.down_proj.weight",
    ),
    "one scale": (
        storage.block_fp8,
        {},
        {"4.up_proj.weight_scale_inv": None},
        ".4.up_proj.weight_scale_inv is missing",
    ),
    "all scales": (
        storage.deepseek_fp4,
        {},
        each("up_proj.scale", None),
        ".0.up_proj.scale is missing",
    ),
    "second scale": (
        storage.nvfp4,
        {},
        each("down_proj.weight_scale_2", None),
        ".0.down_proj.weight_scale_2 is missing",
    ),
    "second scale's shape": (
        storage.nvfp4,
        {},
        each("up_proj.weight_scale_2", weights(5, dtype=np.float32)),
        "has scales of shape [5], expected one for each expert",
    ),
    "fp4 blocks": (
        storage.nvfp4,
        {},
        each("up_proj.weight_scale", weights(64, 3, dtype=float8_e4m3fn)),
        ".0.up_proj.weight_scale has scales of shape [64, 3], expected [64, 6]",
    ),
    "fp8 blocks": (
        storage.block_fp8,
        {},
        each("up_proj.weight_scale_inv", weights(3, 5)),
        "has scales of shape [3, 5], expected one scale for each row or block",
    ),
    "fused without down": (storage.bare, AS_FUSED, {"down_proj": None}, ".down_proj is missing"),
    "fused counts": (
        storage.bare,
        AS_FUSED,
        {"down_proj": weights(10, 96, 64)},
        f".down_proj has 10 experts, expected 11 as in {MODULE}.gate_up_proj",
    ),
    "fused shapes": (
        storage.bare,
        AS_FUSED,
        {"gate_up_proj": weights(11, 64, 96)},
        ".gate_up_proj has experts of shape [64, 96], expected 128 rows of 96 values",
    ),
    "fused matrix": (
        storage.bare,
        AS_FUSED,
        {"down_proj": weights(96, 64)},
        "[experts, rows, columns]",
    ),
    "fused and apart": (
        storage.bare,
        AS_FUSED,
        {"up_proj": weights(11, 64, 96)},
        ".up_proj belongs to none",
    ),
    "fused scales": (
        storage.gpt_oss,
        AS_FUSED,
        {"down_proj_scales": None},
        ".down_proj_scales is missing",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_safetensors(cli, tmp_path, fault):
    stored_as, options, changes, phrase = FAULTS[fault]
    tensors, _ = expert_tensors(MODULE, stored_as, **options)
    tensors = changed(tensors, {f"{MODULE}.{name}": value for name, value in changes.items()})
    tensors.update(expert_tensors(MODULE.replace("1", "0"), stored_as, **options)[0])
    cli.assert_refused(save_folder(tmp_path, {"num_experts": EXPERTS}, tensors), MODULE, phrase)


def test_a_quantised_model_with_no_scale_at_all(cli, tmp_path):
    tensors, _ = expert_tensors(MODULE, lambda *size: storage.row_fp8(*size)[:1])
    save_folder(tmp_path, {"quantization_config": {"quant_method": "fp8"}}, tensors)
    cli.assert_refused(tmp_path, f"{MODULE}.0.gate_proj.weight_scale is missing")


def test_too_many_experts(cli, tmp_path):
    count = 2**20 + 1
    tensors = {f"{MODULE}.{name}_proj": weights(count, 1, 1) for name in ("up", "down")}
    cli.assert_refused(
        save_folder(tmp_path, {}, tensors), f"{count} experts, expected at most {2**20}"
    )


def layer(ending, *experts):
    return {f"ffn_{name}{ending}": (*experts, *size) for name, size in PROJECTIONS.items()}


MERGED = layer("_exps", 8)
APART = {**layer(".0"), **layer(".1")}


@pytest.mark.parametrize(
    ("shapes", "phrase"),
    [
        ({**MERGED, "ffn_up_exps": (7, 64, 96)}, "ffn_up_exps.weight has 7 experts, expected 8"),
        ({**MERGED, "ffn_up_exps": (8, 32, 96)}, "shape [32, 96], expected 64 rows of 96 values"),
        (
            {**MERGED, "ffn_up_exps": (64, 96)},
            "[96, 64], expected dimensions [columns, rows, experts]",
        ),
        (
            {**MERGED, **layer("_chexps", 4)},
            "has 4 chunk experts, expected one for every 4 of the 8",
        ),
        (layer("_chexps", 2), "holds chunk experts, expected routed experts in its layer"),
        (APART, "tensor blk.0.ffn_gate.2.weight is missing"),
        (
            {**APART, "ffn_gate.1": (32, 96)},
            "ffn_gate.1.weight is F32 [96, 32], expected F32 [96, 64]",
        ),
        ({**APART, "ffn_gate.0": (96,)}, "is F32 [96], expected dimensions [columns, rows]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_gguf(cli, tmp_path, shapes, phrase):
    tensors = {f"blk.0.{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
    keys = {"expert_count": 8, "experts_per_group": 4}
    [path] = gguf_files.save(tmp_path / "model.gguf", "grovemoe", keys, tensors)
    cli.assert_refused(path, "model.gguf: ", phrase)
