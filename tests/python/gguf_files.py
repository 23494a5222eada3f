"""GGUF files as the gguf package writes and reads them."""

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFValueType, GGUFWriter, quants
from gguf import GGMLQuantizationType as Type

ROW_TYPES = [
    *(Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0, Type.Q5_0, Type.Q5_1, Type.IQ4_NL),
    *(Type.MXFP4, Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.IQ4_XS),
]


def write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_tensors(*paths):
    return {tensor.name: tensor for path in paths for tensor in GGUFReader(path).tensors}


def random_rows(kind, count, width, seed=0):
    """Stored rows of random bytes, all of whose values are finite."""
    rng = np.random.default_rng(seed)
    block, block_bytes = GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (2 * count * width // block, block_bytes), np.uint8)
    finite = np.isfinite(dequantise(blocks, kind).view(np.float32)).all(axis=1)
    return blocks[finite][: count * width // block].reshape(count, -1)


def dequantise(stored, kind):
    """f32 bits"""
    with np.errstate(all="ignore"):
        return quants.dequantize(np.ascontiguousarray(stored), kind).view(np.uint32)


def save(path, architecture, keys, tensors, **writer_options):
    """Returns the files written.

    Keys are named without the architecture, and one that is None is left out. A tensor is an
    array, or stored bytes and their type.
    """
    writer = GGUFWriter(path, architecture, **writer_options)
    for key, value in keys.items():
        name = key if key.startswith(("general.", "tokenizer.")) else f"{architecture}.{key}"
        if isinstance(value, list) and value and isinstance(value[0], int):
            kind = GGUFValueType.UINT64 if max(value) >= 2**31 else GGUFValueType.INT32
            writer.add_key_value(name, value, GGUFValueType.ARRAY, kind)
        elif value is not None:
            writer.add_key_value(name, value, GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        stored, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, stored, raw_dtype=kind)
    paths = writer.format_shard_names(path)
    write(writer)
    return paths


def patch_record(path, name, type_id=None, offset=None, dims=None):
    """Changes a tensor's record to something that the package would not write."""
    content = bytearray(path.read_bytes())
    start = content.index(len(name).to_bytes(8, "little") + name.encode()) + 8 + len(name)
    type_at = start + 4 + 8 * content[start]
    fields = [(type_at, 4, type_id), (type_at + 4, 8, offset)]
    fields += [(start + 4 + 8 * index, 8, dim) for index, dim in enumerate(dims or [])]
    for at, size, value in fields:
        if value is not None:
            content[at : at + size] = value.to_bytes(size, "little")
    path.write_bytes(content)
