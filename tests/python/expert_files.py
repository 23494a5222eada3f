"""Routed experts and traces. A bank is one layer's experts as [expert, bytes of all planes]."""

import json

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter
from safetensors import safe_open

import gguf_files

EXPERTS, TOP_K = 11, 3
PLANE_ORDER = ("gate", "up", "gate_up", "down")
GRANITE_PLANES = ("input_linear", "output_linear")
# DeepSeek V4.1's published types.
Q2 = {
    "gate": GGMLQuantizationType.IQ2_XXS,
    "up": GGMLQuantizationType.IQ2_XXS,
    "down": GGMLQuantizationType.Q2_K,
}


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


def served(banks, routing):
    """What `replay --out` gives, as [step, byte]."""
    layers = [bank[routing[:, index]] for index, bank in enumerate(banks.values())]
    return np.hstack([layer.reshape(len(routing), -1) for layer in layers])
