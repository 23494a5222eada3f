"""Routed experts and traces. A bank is one layer's experts as [expert, bytes of all planes]."""

import json

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu
from safetensors import safe_open

import gguf_files
from cli import assert_same

EXPERTS, TOP_K = 11, 3
PLANE_ORDER = ("gate", "up", "gate_up", "down")
GRANITE_PLANES = ("input_linear", "output_linear")
# DeepSeek V4.1's published types.
Q2 = {
    "gate": GGMLQuantizationType.IQ2_XXS,
    "up": GGMLQuantizationType.IQ2_XXS,
    "down": GGMLQuantizationType.Q2_K,
}
HIDDEN, FFN = 96, 64
PROJECTIONS = {"gate": (FFN, HIDDEN), "up": (FFN, HIDDEN), "down": (HIDDEN, FFN)}
FUSED = {"gate_up": (2 * FFN, HIDDEN), "down": (HIDDEN, FFN)}
PROJ_NAMES = {name: f"{name}_proj" for name in ("gate", "up", "gate_up", "down")}
W_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


# A storage gives a projection's tensors in the order of their planes:
# the end of the tensor's name, the end of the plane's, the type and one expert's shape.
def plain(rows, columns, ending=".weight"):
    return [(ending, "", bfloat16, (rows, columns))]


def bare(rows, columns):
    return plain(rows, columns, ending="")


def transposed(rows, columns):
    return bare(columns, rows)


def block_fp8(rows, columns, weight=".weight", scale=".weight_scale_inv"):
    blocks = (-(-rows // 64), -(-columns // 64))
    return [(weight, "", float8_e4m3fn, (rows, columns)), (scale, "_scale", bfloat16, blocks)]


def fused_fp8(rows, columns):
    return block_fp8(rows, columns, weight="", scale="_scale_inv")


def row_fp8(rows, columns):
    weight = (".weight", "", float8_e4m3fn, (rows, columns))
    return [weight, (".weight_scale", "_scale", np.float32, (rows, 1))]


def nvfp4(rows, columns):
    return [
        (".weight", "", np.uint8, (rows, columns // 2)),
        (".weight_scale", "_scale", float8_e4m3fn, (rows, columns // 16)),
        (".weight_scale_2", "_scale_2", np.float32, ()),
        (".input_scale", "_input_scale", np.float32, ()),
    ]


def compressed_nvfp4(rows, columns):
    return [
        (".weight_packed", "", np.uint8, (rows, columns // 2)),
        (".weight_scale", "_scale", float8_e4m3fn, (rows, columns // 16)),
        (".weight_global_scale", "_global_scale", np.float32, (1,)),
    ]


def deepseek_fp4(rows, columns):
    weight = (".weight", "", np.int8, (rows, columns // 2))
    return [weight, (".scale", "_scale", float8_e8m0fnu, (rows, columns // 32))]


def gpt_oss(rows, columns):
    return [
        ("_blocks", "", np.uint8, (rows, columns // 32, 16)),
        ("_scales", "_scale", np.uint8, (rows, columns // 32)),
        ("_bias", None, bfloat16, (rows,)),
    ]


def expert_tensors(module, storage, sizes=PROJECTIONS, names=PROJ_NAMES, fused=False, seed=0):
    """One layer's tensors, and its planes by name as [expert, byte]."""
    rng = np.random.default_rng(seed)
    tensors, planes = {}, {}
    for projection, size in sizes.items():
        for ending, plane, dtype, shape in storage(*size):
            length = np.dtype(dtype).itemsize * int(np.prod(shape))
            stored = rng.integers(0, 256, (EXPERTS, length), np.uint8)
            if plane is not None:
                planes[projection + plane] = stored
            name = names[projection] + ending
            if fused:
                tensors[f"{module}.{name}"] = stored.view(dtype).reshape(EXPERTS, *shape)
            else:
                for expert, row in enumerate(stored):
                    tensors[f"{module}.{expert}.{name}"] = row.view(dtype).reshape(shape)
    return tensors, planes


def gguf_name(layer, projection):
    return f"blk.{layer}.ffn_{projection}_exps.weight"


def granite_name(layer, plane):
    return f"model.layers.{layer}.block_sparse_moe.{plane}.weight"


def save_gguf(path, layers, **writer_options):
    """`layers` maps each layer to its projections' types. Returns the files written."""
    rng = np.random.default_rng(5)
    writer = GGUFWriter(path, "qwen3moe", **writer_options)
    writer.add_block_count(max(layers) + 1)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(TOP_K)
    for layer, projections in layers.items():
        # Named like experts, but not routed planes.
        for other in ("ffn_gate_inp.weight", "ffn_up_shexp.weight", "ffn_down_exps.bias"):
            writer.add_tensor(f"blk.{layer}.{other}", np.ones((EXPERTS, 256), np.float32))
        # Reversed, so that the order in the file cannot pass for the order in a slot.
        for projection, kind in reversed(projections.items()):
            block, block_bytes = GGML_QUANT_SIZES[kind]
            rows = 512 if projection == "gate_up" else 256
            stored = rng.integers(0, 256, (EXPERTS, rows, 256 // block * block_bytes), np.uint8)
            writer.add_tensor(gguf_name(layer, projection), stored, raw_dtype=kind)
    paths = writer.format_shard_names(path)
    gguf_files.write(writer)
    return paths


def _bank(planes):
    return np.hstack([plane.reshape(len(plane), -1).view(np.uint8) for plane in planes])


def gguf_banks(*paths):
    """Layer to bank, as the gguf package reads them."""
    tensors = gguf_files.read_tensors(*paths)
    layers = [int(name.split(".")[1]) for name in tensors if name.endswith("down_exps.weight")]
    names = {layer: [gguf_name(layer, each) for each in PLANE_ORDER] for layer in sorted(layers)}
    return {
        layer: _bank(tensors[name].data for name in each if name in tensors)
        for layer, each in names.items()
    }


def granite_banks(folder, layers):
    """Layer to bank, as the safetensors package reads them."""
    with safe_open(folder / "model.safetensors", "numpy") as file:
        return {
            layer: _bank(file.get_tensor(granite_name(layer, plane)) for plane in GRANITE_PLANES)
            for layer in range(layers)
        }


def random_routing(steps, layers, experts=EXPERTS, top_k=TOP_K):
    return np.random.default_rng(6).random((steps, layers, experts)).argsort()[..., :top_k]


def save_trace(path, routing, experts=EXPERTS):
    header = {"layers": routing.shape[1], "experts": experts, "top_k": routing.shape[2]}
    path.write_text("".join(json.dumps(line) + "\n" for line in [header, *routing.tolist()]))
    return path


def check_served(cli, checkpoint, banks):
    """Replays every expert of every layer."""
    experts = len(next(iter(banks.values())))
    routing = np.broadcast_to(np.arange(experts)[::-1, None, None], (experts, len(banks), 1))
    trace = save_trace(cli.scratch / "trace.jsonl", routing, experts)
    assert_same(cli.replay(checkpoint, trace, slots=TOP_K)[0], served(banks, routing))


def served(banks, routing):
    """What `replay --out` gives, as [step, byte]."""
    layers = [bank[routing[:, index]] for index, bank in enumerate(banks.values())]
    return np.hstack([layer.reshape(len(routing), -1) for layer in layers])
