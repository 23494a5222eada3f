"""DeepSeek's Engram tables in the published GGUF dialect, with the rows they should give."""

from dataclasses import dataclass, field

import numpy as np
from gguf import GGUFValueType, GGUFWriter

import bundled
import gguf_files
import reference

ARCHITECTURE = "deepseek41"
ROW_BYTES = 264
# No code overflows under a scale up to this one.
LARGEST_SAFE_SCALE = 246


def key_name(key):
    return f"{ARCHITECTURE}.engram.{key}"


def tensor_name(layer):
    return f"blk.{layer}.engram_embd.weight"


def valid_rows(rng, count):
    rows = rng.integers(0, 256, (count, ROW_BYTES), np.uint8)
    rows[(rows & 0x7F) == 0x7F] -= 1
    rows[:, 256:] = rng.integers(0, LARGEST_SAFE_SCALE + 1, (count, 8))
    return rows


def _token_map(case):
    description, config = case["token_map"], case["config"]
    if description["kind"] == "affine":
        tokens = np.arange(config["vocab_size"])
        size = config["engram_compressed_vocab_size"]
        return (description["a"] * tokens + description["b"]) % size
    ids, fresh = [], 0
    for run, target in zip(description["merges"][::2], description["merges"][1::2]):
        ids += [*range(fresh, fresh + run), target]
        fresh += run
    return np.array([*ids, *range(fresh, fresh + config["vocab_size"] - len(ids))])


@dataclass
class Engram:
    token_map: np.ndarray
    compressed_vocab_size: int
    pad: int
    constants: dict
    # Layer to stored bytes, indexed by row id.
    tables: dict = field(default_factory=dict)

    @classmethod
    def from_case(cls, case):
        """The hash of one of the vectors' cases, without tables."""
        config, expect = case["config"], case["expect"]
        each = map(reference.Constants.packed, expect["multipliers"], expect["primes"])
        constants = dict(zip(config["engram_layer_ids"], each))
        size = config["engram_compressed_vocab_size"]
        return cls(_token_map(case), size, expect["pad_id"], constants)

    @classmethod
    def random(cls):
        model = cls.from_case(bundled.case("engram-hash", "published shape, small tables"))
        rng = np.random.default_rng(2)
        model.tables = {layer: valid_rows(rng, c.rows) for layer, c in model.constants.items()}
        return model

    def row_ids(self, layer, tokens, mask=None):
        constants = self.constants[layer]
        return reference.engram_row_ids(self.token_map, self.pad, constants, tokens, mask)

    def expected(self, tokens, mask=None, dtype="bf16"):
        """[token, table, head, value]"""
        rows = [self.tables[layer][self.row_ids(layer, tokens, mask)] for layer in self.constants]
        stored = np.stack(rows, axis=1)
        if mask is not None:
            stored[np.asarray(mask) == 0] = 0
        return reference.as_dtype(stored, reference.decode_engram, dtype)

    def keys(self):
        each = self.constants.values()
        return {
            "encoding": "e4m3_e8m0_32_row264",
            "layer_ids": list(self.constants),
            "rows": [constants.rows for constants in each],
            "primes": [size for constants in each for size in constants.sizes],
            "multipliers": [value for constants in each for value in constants.multipliers],
            "token_map": self.token_map.tolist(),
            "pad_id": self.pad,
            "compressed_vocab_size": self.compressed_vocab_size,
        }

    def writer(self, path, **overrides):
        """A writer with the keys and no tensors. An override of None leaves that key out."""
        writer = GGUFWriter(path, ARCHITECTURE)
        writer.add_custom_alignment(16384)
        for key, value in {**self.keys(), **overrides}.items():
            if isinstance(value, list):
                kind = GGUFValueType.UINT64 if key == "multipliers" else GGUFValueType.UINT32
                writer.add_key_value(key_name(key), value, GGUFValueType.ARRAY, kind)
            elif isinstance(value, str):
                writer.add_string(key_name(key), value)
            elif value is not None:
                writer.add_uint32(key_name(key), value)
        return writer

    def save(self, path, **overrides):
        writer = self.writer(path, **overrides)
        writer.add_tensor("output_norm.weight", np.ones(7, np.float32))
        for layer, table in self.tables.items():
            writer.add_tensor(tensor_name(layer), table.view(np.int8))
        gguf_files.write(writer)
        return path
