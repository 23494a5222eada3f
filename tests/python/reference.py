"""Both hashes, the token map, the decoders and LRU, written plainly and apart from the Rust.

The number formats are left to ml_dtypes. test_reference.py holds all this to the vectors.
"""

import re
import unicodedata
from dataclasses import dataclass
from itertools import count, islice
from math import isqrt

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu

BF16_NAN = 0x7FC0
U64 = 2**64


@dataclass
class Constants:
    """One table's hash."""

    multipliers: list
    sizes: list
    offsets: list

    @classmethod
    def packed(cls, multipliers, sizes):
        offsets = [sum(sizes[:head]) for head in range(len(sizes))]
        return cls([int(multiplier) for multiplier in multipliers], list(sizes), offsets)

    @property
    def rows(self):
        return max(offset + size for offset, size in zip(self.offsets, self.sizes))

    def row_ids(self, window):
        """[token, lookback] ids to [token, head] rows. Products wrap as signed 64-bit."""
        mixed = np.bitwise_xor.accumulate(window * np.array(self.multipliers, np.int64), axis=1)
        per_head = np.repeat(mixed[:, 1:], len(self.sizes) // (window.shape[1] - 1), axis=1)
        return per_head % np.array(self.sizes) + np.array(self.offsets)


def _window(ids, length, stop):
    """Each position's id and those before it; everything behind an earlier `stop` is `stop`."""
    padded = np.concatenate([np.full(length - 1, stop), ids]).astype(np.int64)
    window = np.lib.stride_tricks.sliding_window_view(padded, length)[:, ::-1].copy()
    history = window[:, 1:]
    history[np.logical_or.accumulate(history == stop, axis=1)] = stop
    return window


def _masked(ids, mask, replacement):
    return np.asarray(ids) if mask is None else np.where(mask, ids, replacement)


def _primes_from(start):
    return (n for n in count(max(start, 2)) if all(n % d for d in range(2, isqrt(n) + 1)))


def _splitmix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % U64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % U64
    return z ^ z >> 31


def qwen_constants(config):
    """0-based layer number to the constants that config.json implies, ascending."""
    ngram = config.get("ngram_size", 3)
    heads = (ngram - 1) * config.get("heads_per_ngram", 8)
    half = max(1, (2**63 - 1) // config["vocab_size"] // 2)
    primes = _primes_from(config.get("ngram_vocab_size_base", 20_000_000))
    layers = {}
    for index, layer_id in enumerate(sorted(set(config["ple_layer_ids"]))):
        seed = config.get("seed", 1234) + 10007 * index
        draws = [_splitmix((seed + 0x9E3779B97F4A7C15 * (i + 2)) % U64) for i in range(ngram)]
        multipliers = [2 * (draw % half) + 1 for draw in draws]
        layers[layer_id - 1] = Constants.packed(multipliers, list(islice(primes, heads)))
    return layers


def qwen_row_ids(config, constants, tokens, mask=None):
    """[token, head]"""
    eos = int(np.ravel(config["eos_token_id"])[0])
    window = _window(_masked(tokens, mask, eos), len(constants.multipliers), eos)
    return constants.row_ids(window)


def engram_constants(config):
    """Layer number to the constants that config.json implies, in the order listed."""
    ngram = config["engram_max_ngram_size"]
    bound = (2**63 - 1) // config["engram_compressed_vocab_size"] // 2
    primes = _primes_from(config["engram_vocab_size"])
    return {
        layer: Constants.packed(
            2 * np.random.default_rng(10007 * layer).integers(0, bound, ngram) + 1,
            list(islice(primes, (ngram - 1) * config["engram_n_heads"])),
        )
        for layer in config["engram_layer_ids"]
    }


def byte_symbols():
    """The character that byte-level BPE writes for each byte."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = count(256)
    return [chr(byte if byte in printable else next(others)) for byte in range(256)]


def engram_token_map(tokenizer):
    """The compressed id of each token in the content of a tokenizer.json."""
    tokens = {token_id: token for token, token_id in tokenizer["model"]["vocab"].items()}
    tokens.update((added["id"], added["content"]) for added in tokenizer["added_tokens"])
    byte_of = {symbol: byte for byte, symbol in enumerate(byte_symbols())}

    def key(token):
        is_bytes = all(symbol in byte_of for symbol in token)
        text = bytes(map(byte_of.get, token)).decode(errors="replace") if is_bytes else token
        if "\ufffd" in text:
            return token
        letters = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text))
        plain = "".join(c.lower() for c in letters if unicodedata.category(c)[0] != "M")
        plain = re.sub("[ \t\r\n]+", " ", plain)
        # Python counts four separators as white space that Unicode does not.
        trimmed = re.sub(r"\A[^\S\x1c-\x1f]+|[^\S\x1c-\x1f]+\Z", "", plain)
        return (plain if plain == " " else trimmed).replace("\ue000", " ") or text

    ids = {}
    return np.array([ids.setdefault(key(tokens[token]), len(ids)) for token in range(len(tokens))])


def engram_row_ids(token_map, pad, constants, tokens, mask=None):
    """[token, head]"""
    dead = -1
    window = _window(_masked(token_map[tokens], mask, dead), len(constants.multipliers), dead)
    window[np.logical_or.accumulate(window == dead, axis=1)] = pad
    return constants.row_ids(window)


def _product_bits(codes, scales):
    with np.errstate(over="ignore", invalid="ignore"):
        product = codes.view(float8_e4m3fn).astype(np.float32) * scales.astype(np.float32)
        bits = product.astype(bfloat16).view(np.uint16)
    bits[np.isnan(product)] = BF16_NAN
    return bits


def decode_qwen(stored, scale):
    """Stored bytes to BF16 bits. A table without a scale is BF16 already."""
    return stored.view(np.uint16) if scale is None else _product_bits(stored, np.asarray(scale))


def decode_engram(stored):
    """Rows of codes, and then a scale for every 32, to BF16 bits."""
    width = stored.shape[-1] // 33 * 32
    blocks = stored[..., :width].reshape(*stored.shape[:-1], -1, 32)
    scales = stored[..., width:, None].view(float8_e8m0fnu)
    return _product_bits(blocks, scales).reshape(*stored.shape[:-1], width)


def decode_nvfp4(packed, scales, scale_2):
    """f32 values. The low nibble is the even column."""
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*scales.shape, 16)
    factors = scales.view(float8_e4m3fn).astype(np.float32) * scale_2
    values = codes.view(float4_e2m1fn).astype(np.float32) * factors[..., None]
    return values.reshape(*scales.shape[:-1], -1)


def as_dtype(stored, decode, dtype):
    """What `gather --dtype` gives for these stored rows, as bit patterns."""
    if dtype == "raw":
        return stored
    bits = decode(stored)
    return bits if dtype == "bf16" else bits.astype(np.uint32) << 16


def lru_misses(routing, slots):
    """Misses of each layer for [step, layer, k] ids. Of one step's ids the lowest is the oldest."""
    misses = [0] * routing.shape[1]
    for layer in range(len(misses)):
        resident = []
        for ids in routing[:, layer].tolist():
            misses[layer] += len(set(ids) - set(resident))
            resident = ([e for e in resident if e not in ids] + sorted(set(ids)))[-slots:]
    return misses
