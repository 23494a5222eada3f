"""Checkpoints of the published sizes, in which only the rows that some tokens touch hold data."""

import json
import os
import struct
from dataclasses import dataclass

import numpy as np

import bundled
import gguf_files
import reference
from engram_files import ROW_BYTES, Engram, tensor_name, valid_rows
from qwen_files import INDEX, PUBLISHED_SCALE, Qwen, constant_tensors, module_name

SHARDS, SHARD_ROWS, WIDTH = 128, 2_500_012, 160
# Each file is then larger than 4 GiB.
SHARDS_PER_FILE = 16


@dataclass
class SparseTable:
    ids: np.ndarray
    rows: np.ndarray

    def __getitem__(self, ids):
        return self.rows[np.searchsorted(self.ids, ids)]

    def write(self, path, offset, first_row, row_count):
        """Fills in the tensor at `offset`, which holds these rows of the table."""
        inside = (self.ids >= first_row) & (self.ids < first_row + row_count)
        with open(path, "r+b") as file:
            for row_id, row in zip(self.ids[inside].tolist(), self.rows[inside]):
                os.pwrite(file.fileno(), row, offset + (row_id - first_row) * row.size)


def _write_safetensors(path, small, shards):
    """The package cannot leave holes. Returns each shard's offset in the file."""
    dtypes = {"int64": "I64", "bfloat16": "BF16"}
    entries = [(name, dtypes[a.dtype.name], a.shape, a.nbytes) for name, a in small.items()]
    entries += [(name, "F8_E4M3", (SHARD_ROWS, WIDTH), SHARD_ROWS * WIDTH) for name in shards]
    header, end = {}, 0
    for name, dtype, shape, size in entries:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = b"".join(array.tobytes() for array in small.values())
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    start = 8 + len(text)
    os.truncate(path, start + end)
    return [start + header[name]["data_offsets"][0] for name in shards]


def qwen(folder, tokens, mask):
    config = bundled.case("qwen-ple-hash", "published")["config"]
    layer = 1
    model = Qwen(config, reference.qwen_constants(config), {}, {layer: PUBLISHED_SCALE})
    ids = np.unique(model.row_ids(layer, tokens, mask))
    rows = np.random.default_rng(3).integers(0, 256, (len(ids), WIDTH), np.uint8)
    table = model.tables[layer] = SparseTable(ids, rows)

    module = module_name(layer)
    constants = constant_tensors(module, model.constants[layer])
    constants[f"{module}.ngram_embedding.weight_scale"] = PUBLISHED_SCALE
    weight_map = {}
    for first in range(0, SHARDS, SHARDS_PER_FILE):
        path = folder / f"model-{first // SHARDS_PER_FILE + 1:05}.safetensors"
        small = constants if first == 0 else {}
        numbers = range(first, first + SHARDS_PER_FILE)
        names = [f"{module}.ngram_embedding.shard_{number}.weight" for number in numbers]
        for number, offset in zip(numbers, _write_safetensors(path, small, names)):
            table.write(path, offset, number * SHARD_ROWS, SHARD_ROWS)
        weight_map.update(dict.fromkeys([*small, *names], path.name))
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(model.config_json()))
    return model, folder


def engram(folder, tokens, mask):
    model = Engram.from_case(bundled.case("engram-hash", "published"))
    path = folder / "model.gguf"
    writer = model.writer(path)
    sizes = {layer: constants.rows * ROW_BYTES for layer, constants in model.constants.items()}
    for layer, size in sizes.items():
        shape = (size // ROW_BYTES, ROW_BYTES)
        writer.add_tensor_info(tensor_name(layer), shape, np.dtype(np.int8), size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    parts = [path.stat().st_size, *sizes.values()]
    os.truncate(path, sum(writer.ggml_pad(part, writer.data_alignment) for part in parts))

    tensors = gguf_files.read_tensors(path)
    rng = np.random.default_rng(4)
    for layer, constants in model.constants.items():
        ids = np.unique(model.row_ids(layer, tokens, mask))
        table = model.tables[layer] = SparseTable(ids, valid_rows(rng, len(ids)))
        table.write(path, tensors[tensor_name(layer)].data_offset, 0, constants.rows)
    return model, path
