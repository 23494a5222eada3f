"""DeepSeek's Engram tables in each form, with the rows they should give."""

import json
from dataclasses import dataclass, field

import numpy as np
from gguf import GGUFValueType, GGUFWriter
from ml_dtypes import float8_e4m3fn, float8_e8m0fnu

import bundled
import gguf_files
import reference
from qwen_files import JOINED, save_folder

ARCHITECTURE = "deepseek41"
ROW_BYTES = 264
# No code overflows under a scale up to this one.
LARGEST_SAFE_SCALE = 246


def key_name(key):
    return f"{ARCHITECTURE}.engram.{key}"


def tensor_name(layer):
    return f"blk.{layer}.engram_embd.weight"


def valid_rows(rng, count, width=256):
    rows = rng.integers(0, 256, (count, width + width // 32), np.uint8)
    rows[(rows & 0x7F) == 0x7F] -= 1
    rows[:, width:] = rng.integers(0, LARGEST_SAFE_SCALE + 1, (count, width // 32))
    return rows


def small_tokenizer():
    """Every byte, and words that each step of the token map merges or keeps apart."""
    symbols = reference.byte_symbols()
    words = [
        *("the", " The", "THE\n", "\u00a0the\u3000", "a b", "a \t\r\nb", "a\u2003b", "\n\n", "  "),
        *("caf\u00e9", "cafe\u0301", "CAFE", "\ufb01", "fi", "\u2026", "...", "\u0130", "\u00df"),
        # A final sigma, marks of the three kinds, and marks alone.
        *("\u039f\u03a3", "\u03bf\u03c3", "\u03bf\u03c2", "\u0915\u093e", "\u0915", "1\u20e3"),
        *("\u0301", "\u0300", "a\ue000b", "\ue000", "\u2028", "\x1cx", "A\ufffd", "a\ufffd"),
    ]
    tokens = ["<s>", "</s>", "<replaced>", *symbols]
    tokens += ["".join(symbols[byte] for byte in word.encode()) for word in words]
    added = {2: "THE ", len(tokens): "<\uff5cUser\uff5c>", len(tokens) + 1: "<|user|>"}
    return {
        "added_tokens": [{"id": token_id, "content": text} for token_id, text in added.items()],
        "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}},
    }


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

    @classmethod
    def from_tokenizer(cls, tokenizer, **overrides):
        """A small model without tables, and its config."""
        token_map = reference.engram_token_map(tokenizer)
        config = {
            "engram_layer_ids": [1, 14],
            "engram_max_ngram_size": 4,
            "engram_n_heads": 8,
            "engram_head_dim": 256,
            "engram_vocab_size": 30,
            "engram_pad_token_id": 120,
            "engram_compressed_vocab_size": int(token_map.max()) + 1,
            **overrides,
        }
        constants = reference.engram_constants(config)
        config["engram_num_embeddings"] = [each.rows for each in constants.values()]
        pad = int(token_map[config["engram_pad_token_id"]])
        return cls(token_map, config["engram_compressed_vocab_size"], pad, constants), config

    def row_ids(self, layer, tokens, mask=None):
        constants = self.constants[layer]
        return reference.engram_row_ids(self.token_map, self.pad, constants, tokens, mask)

    def stored(self, tokens, mask=None):
        """[token, table, head, byte]"""
        rows = [self.tables[layer][self.row_ids(layer, tokens, mask)] for layer in self.constants]
        stored = np.stack(rows, axis=1)
        if mask is not None:
            stored[np.asarray(mask) == 0] = 0
        return stored

    def expected(self, tokens, mask=None, dtype="bf16"):
        """[token, table, head, value]"""
        return reference.as_dtype(self.stored(tokens, mask), reference.decode_engram, dtype)

    def quantised_keys(self, dialect):
        """Dialect B or C. The latter holds the pad as a token, not yet mapped."""
        keys = self.keys()
        layers, primes, multipliers = keys["layer_ids"], keys["primes"], keys["multipliers"]
        ngram = len(multipliers) // len(layers)
        heads = len(primes) // len(layers) // (ngram - 1)
        if dialect == "B":
            return {
                "engram.layer_ids": layers,
                "engram.max_ngram_size": ngram,
                "engram.head_count": heads,
                "engram.key_length": 256,
                "engram.primes": primes,
                "engram.multipliers": multipliers,
                "engram.offsets": [at for each in self.constants.values() for at in each.offsets],
                "engram.token_map": keys["token_map"],
                "engram.pad_id": self.pad,
            }
        pad_token = keys["token_map"].index(self.pad)
        assert pad_token != self.pad, "a pad that maps to itself would hide a mistake"
        return {
            "ple.layers": layers,
            "ple.ngram_size": ngram,
            "ple.heads_per_ngram": heads,
            "embedding_length_per_layer_input": 256,
            "ple.head_vocab_sizes": primes,
            "ple.layer_multipliers": multipliers,
            "ple.head_offsets": np.cumsum([0, *primes[:-1]]).tolist(),
            "engram.token_map": keys["token_map"],
            "engram.pad_token_id": pad_token,
        }

    def quantise(self, kind):
        """Gives it tables of a ggml type."""
        self.tables = {
            layer: gguf_files.random_rows(kind, constants.rows, 256, layer)
            for layer, constants in self.constants.items()
        }
        return self

    def quantised_tensors(self, dialect, kind, spare_rows=0):
        def stored(*tables):
            return np.vstack([*tables, tables[0][:spare_rows]]), kind

        if dialect == "B":
            return {tensor_name(layer): stored(table) for layer, table in self.tables.items()}
        return {JOINED: stored(*self.tables.values())}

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


@dataclass
class Official:
    """DeepSeek's own checkpoint, in parts that a test may change before saving it."""

    model: Engram
    config: dict
    tokenizer: dict
    tensors: dict

    @classmethod
    def random(cls, tokenizer=None, **overrides):
        tokenizer = tokenizer or small_tokenizer()
        model, config = Engram.from_tokenizer(tokenizer, **overrides)
        rng = np.random.default_rng(8)
        width = config["engram_head_dim"]
        tensors = {}
        for layer, constants in model.constants.items():
            rows = model.tables[layer] = valid_rows(rng, constants.rows, width)
            module = f"layers.{layer}.engram"
            tensors[f"{module}.embed.weight"] = rows[:, :width].copy().view(float8_e4m3fn)
            tensors[f"{module}.embed.scale"] = rows[:, width:].copy().view(float8_e8m0fnu)
            tensors[f"{module}.wkv.weight"] = np.ones((3, 5), float8_e4m3fn)
        return cls(model, config, tokenizer, tensors)

    def save(self, folder, files=1, flat=False):
        nested = {"model_type": "deepseek_v41", "text_config": self.config}
        save_folder(folder, self.config if flat else nested, self.tensors, files)
        (folder / "tokenizer.json").write_text(json.dumps(self.tokenizer))
        return folder
