"""Quantised copies of tiny models. Each quantiser gives a weight's tensors, and its values.

The values come from transformers' own decoders, from compressed-tensors, or from ml_dtypes.
"""

import re

import ml_dtypes
import numpy as np
import torch

import tiny_models


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def by_transformers(codes, scales):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def block_fp8(weight):
    blocks = weight.float().unflatten(1, (-1, 32)).unflatten(0, (-1, 16))
    scales = blocks.abs().amax((1, 3)) / 440
    codes = (weight / torch.kron(scales, torch.ones(16, 32))).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, by_transformers(codes, scales)


def deepseek_fp4(weight):
    rows, columns = weight.shape
    codes = random_bytes(rows, columns // 2).view(torch.int8)
    scales = random_bytes(rows, columns // 32, low=120, high=125).view(torch.float8_e8m0fnu)
    return {"weight": codes, "scale": scales}, by_transformers(codes, scales)


def modelopt_nvfp4(weight, scale_2=None):
    rows, columns = weight.shape
    codes = random_bytes(rows, columns // 2)
    scales = random_bytes(rows, columns // 16, low=0x30, high=0x50).view(torch.float8_e4m3fn)
    scale_2 = scale_2 or torch.rand(()) / 50
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).view(rows, columns).numpy()
    values = torch.from_numpy(nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32))
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": scale_2}
    both = (scales.float() * scale_2).repeat_interleave(16, dim=1)
    return {**tensors, "input_scale": torch.rand(())}, values * both


def compressed(preset, packing):
    """A quantiser, and the quantization_config."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    arguments = scheme.weights
    if arguments.group_size == 128:
        arguments.group_size = 32
    if arguments.block_structure:
        arguments.block_structure = [16, 32]
    compressor = BaseCompressor.get_value_from_registry(packing)

    def quantise(weight):
        block = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        blocks = weight.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        if arguments.strategy == "tensor":
            low, high = low.min(), high.max()
        state = {"weight": weight}
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            low, high, arguments, state.get("weight_global_scale")
        )
        tensors = compressor.compress(state, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    return quantise, {
        "quant_method": "compressed-tensors",
        "format": packing,
        "config_groups": groups,
    }


def quantise_model(source, folder, quantise, scheme, dense=r"self_attn\.o_proj", for_dense=None):
    """The quantised model, and a plain one with its values. `dense` weights are quantised too."""
    torch.manual_seed(0)
    plain = {}

    def edit(tensors):
        for name in list(tensors):
            if match := re.fullmatch(rf"(.*(\.experts\.\d+\.\w+|({dense})))\.weight", name):
                own = (for_dense if match[3] else None) or quantise
                parts, values = own(weight := tensors.pop(name))
                plain[name] = values.to(weight.dtype).contiguous()
                tensors.update(
                    {f"{match[1]}.{key}": part.contiguous() for key, part in parts.items()}
                )
        assert any(".experts." in name for name in plain)
        assert any(".experts." not in name for name in plain)

    quantised = tiny_models.rewrite(source, folder / "quantised", edit, quantization_config=scheme)
    return quantised, tiny_models.rewrite(source, folder / "plain", lambda each: each.update(plain))


def gpt_oss_mxfp4(source, folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    plain = {}

    def edit(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = tensors[f"{name}_blocks"] = random_bytes(experts, outputs, inputs // 32, 16)
            scales = tensors[f"{name}_scales"] = random_bytes(*blocks.shape[:3], low=121, high=127)
            plain[name] = convert_moe_packed_tensors(blocks, scales)

    scheme = {"quant_method": "mxfp4"}
    quantised = tiny_models.rewrite(source, folder / "quantised", edit, quantization_config=scheme)
    return quantised, tiny_models.rewrite(source, folder / "plain", lambda each: each.update(plain))
