"""A tiny Qwen GGUF whose every byte follows from a formula, and the answers that it must give.

`python model.py OUT` writes it. The C and Rust programs state the same formulas for themselves.
"""

import struct
import sys

VOCABULARY = 100
EOS = 2
MULTIPLIERS = [1_000_003, 7_919, 104_729]
HEAD_SIZES = [11, 13, 17, 19]
HEAD_OFFSETS = [0, 11, 24, 41]
TABLE_LAYER = 1
ROWS = 60
HEADS = 4
WIDTH = 32

LAYERS = [0, 2]
EXPERTS = 8
TOP_K = 2
# Only layer 0 has chunk experts.
CHUNK_EXPERTS = 4
PLANES = ["gate", "up", "down"]
SIDE = 16
PLANE_BYTES = SIDE * SIDE * 4

TOKENS = [5, 99, 2, 41, 41, 0, 17]
F32 = 0
BF16 = 30


def row(row_id):
    """Whole numbers below 256, which BF16 holds exactly."""
    return [float((row_id * 7 + column * 3) % 251) for column in range(WIDTH)]


def as_f32(values):
    return struct.pack(f"<{len(values)}f", *values)


def as_bf16(values):
    return b"".join(struct.pack("<f", value)[2:] for value in values)


def plane(layer, index, expert, chunks=False):
    start = layer * 31 + index * 17 + expert * 5 + 100 * chunks
    return bytes((start + at) % 251 for at in range(PLANE_BYTES))


def row_ids(tokens):
    """[token][head]. Two heads hash the bigram, and two the trigram. EOS hides what precedes it."""
    ids = []
    previous = EOS
    before = EOS
    for token in tokens:
        bigram = token * MULTIPLIERS[0] ^ previous * MULTIPLIERS[1]
        trigram = bigram ^ before * MULTIPLIERS[2]
        mixes = [bigram, bigram, trigram, trigram]
        ids.append([HEAD_OFFSETS[head] + mixes[head] % HEAD_SIZES[head] for head in range(HEADS)])
        before = EOS if token == EOS else previous
        previous = token
    return ids


def values(tokens):
    """[token][head][value], flat."""
    return [value for ids in row_ids(tokens) for row_id in ids for value in row(row_id)]


def _string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def _key(name, value):
    if isinstance(value, str):
        return _string(name) + struct.pack("<I", 8) + _string(value)
    if isinstance(value, list):
        return _string(name) + struct.pack(f"<IIQ{len(value)}Q", 9, 10, len(value), *value)
    return _string(name) + struct.pack("<II", 4, value)


def _tensors():
    """Yields the name, dimensions, type and bytes of each."""
    table = b"".join(as_bf16(row(row_id)) for row_id in range(ROWS))
    yield "per_layer_token_embd.weight", [WIDTH, ROWS], BF16, table
    for index, name in enumerate(PLANES):
        for layer in LAYERS:
            data = b"".join(plane(layer, index, expert) for expert in range(EXPERTS))
            yield f"blk.{layer}.ffn_{name}_exps.weight", [SIDE, SIDE, EXPERTS], F32, data
        data = b"".join(plane(0, index, expert, chunks=True) for expert in range(CHUNK_EXPERTS))
        yield f"blk.0.ffn_{name}_chexps.weight", [SIDE, SIDE, CHUNK_EXPERTS], F32, data


def write(path):
    keys = {
        "general.architecture": "qwen4exp",
        "qwen4exp.vocab_size": VOCABULARY,
        "qwen4exp.expert_used_count": TOP_K,
        "qwen4exp.ple.layers": [TABLE_LAYER],
        "qwen4exp.ple.ngram_size": 3,
        "qwen4exp.ple.heads_per_ngram": 2,
        "qwen4exp.ple.eos_token_id": EOS,
        "qwen4exp.ple.layer_multipliers": MULTIPLIERS,
        "qwen4exp.ple.head_vocab_sizes": HEAD_SIZES,
        "qwen4exp.ple.head_offsets": HEAD_OFFSETS,
    }
    tensors = list(_tensors())
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    header += b"".join(_key(name, value) for name, value in keys.items())
    payload = b""
    # Each tensor's length is a multiple of GGUF's alignment, 32, so only the header needs padding.
    for name, dimensions, kind, data in tensors:
        header += _string(name) + struct.pack("<I", len(dimensions))
        header += struct.pack(f"<{len(dimensions)}QIQ", *dimensions, kind, len(payload))
        payload += data
    with open(path, "wb") as file:
        file.write(header + bytes(-len(header) % 32) + payload)


if __name__ == "__main__":
    write(sys.argv[1])
