#!/usr/bin/env python3
"""Writes tests/vectors/quantised-rows.json: stored rows, and digests of what they decode to.

ggml's types are decoded by the `gguf` package, and FP4 by `ml_dtypes` and NumPy.
It needs the packages in tools/requirements.txt.
"""

from __future__ import annotations

import hashlib
import importlib
import json
import random
import struct
from pathlib import Path
from typing import Any

# Imported by name, so that the script type-checks where they are not installed.
gguf, ml_dtypes, np = map(importlib.import_module, ("gguf", "ml_dtypes", "numpy"))

TARGET = Path(__file__).resolve().parent.parent / "tests/vectors/quantised-rows.json"

# Where a block keeps its F16 scales.
SCALE_OFFSETS = {
    "Q8_0": [0],
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "IQ4_NL": [0],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_XS": [0],
}
# Both zeros, subnormals, the largest, an infinity and a NaN.
EXTREME_F16 = [0x0000, 0x8000, 0x0001, 0x83FF, 0x7BFF, 0xFC00, 0xFE01]
# Ties, a subnormal, what rounds to infinity, and NaNs whose payloads BF16 has no room for.
EXTREME_F32 = [0x3F808000, 0x3F818000, 0x80018000, 0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF, 0x80000000]
EXTREME_E8M0 = [0, 1, 2, 3, 127, 252, 253, 254, 255]
EXTREME_E4M3 = [0x00, 0x80, 0x01, 0x07, 0x08, 0x7E, 0xFE, 0x7F, 0xFF]
NVFP4_SECOND_SCALES = [1.0, 3.7e-5, 1.3e-38, 7e-43, 2.9e36]


def scaled_blocks(rng: random.Random, name: str) -> bytes:
    """A random block, then one for each extreme scale, then extreme pairs if there are two."""
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    offsets = SCALE_OFFSETS[name]
    scales = [[0x2E66, 0x3A9D], *([scale, rng.getrandbits(14)] for scale in EXTREME_F16)]
    if len(offsets) == 2:
        scales += [[0x8000, 0x0000], [0x8000, 0x8000], [0x0001, 0x7BFF], [0x7C00, 0x7C00]]
    row = b""
    for pair in scales:
        block = bytearray(rng.randbytes(size))
        for index, offset in enumerate(offsets):
            struct.pack_into("<H", block, offset, pair[index])
        row += block
    return row


def vector(name: str, row: bytes, values: Any, *, computed: bool) -> dict[str, object]:
    """Fixes the bits of NaNs, on which processors disagree, to the ones that `Dtype` documents."""
    nan = np.isnan(values)
    bits = values.view("<u4")
    if computed:
        bits = np.where(nan, np.uint32(0x7FC00000), bits)
    rounded = values.astype(ml_dtypes.bfloat16).view("<u2")
    narrow = np.where(nan, (bits >> 16 | 0x40).astype("<u2"), rounded)
    return {
        "type": name,
        "width": values.size,
        "f32_sha256": hashlib.sha256(bits.tobytes()).hexdigest(),
        "bf16_sha256": hashlib.sha256(narrow.tobytes()).hexdigest(),
        "row": row.hex(),
    }


def ggml_vector(name: str, row: bytes) -> dict[str, object]:
    values = gguf.dequantize(np.frombuffer(row, np.uint8), gguf.GGMLQuantizationType[name])
    return vector(name, row, values, computed=name not in ("F32", "F16", "BF16"))


def e2m1_values(codes: bytes) -> Any:
    packed = np.frombuffer(codes, np.uint8)
    unpacked = np.stack([packed & 15, packed >> 4], axis=1).view(ml_dtypes.float4_e2m1fn)
    return unpacked.astype(np.float32)


def nvfp4_vector(rng: random.Random, scale_2: float) -> dict[str, object]:
    scales = bytes(EXTREME_E4M3) + rng.randbytes(5)
    codes = b""
    for _ in scales:
        shuffled = rng.sample(range(16), 16)
        codes += bytes(shuffled[at] | shuffled[at + 1] << 4 for at in range(0, 16, 2))
    both = np.frombuffer(scales, ml_dtypes.float8_e4m3fn).astype(np.float32) * np.float32(scale_2)
    values = e2m1_values(codes).reshape(-1, 16) * both[:, None]
    scale_bits = int(np.float32(scale_2).view("<u4"))
    return {"scale_2_bits": scale_bits, **vector("NVFP4", codes + scales, values, computed=True)}


def scaled_vector(name: str, row: bytes, scale: float) -> dict[str, object]:
    values = gguf.dequantize(np.frombuffer(row, np.uint8), gguf.GGMLQuantizationType[name])
    scale_bits = int(np.float32(scale).view("<u4"))
    return {
        "scale_bits": scale_bits,
        **vector(name, row, values * np.float32(scale), computed=True),
    }


def e8m0_values(scales: bytes) -> Any:
    return np.frombuffer(scales, ml_dtypes.float8_e8m0fnu).astype(np.float32)[:, None]


def fp4_blocks_vector(rng: random.Random) -> dict[str, object]:
    scales = bytes(EXTREME_E8M0)
    codes = rng.randbytes(16 * len(scales))
    values = e2m1_values(codes).reshape(-1, 32) * e8m0_values(scales)
    return vector("e2m1_e8m0_32", codes + scales, values, computed=True)


def main() -> None:
    rng = random.Random(0)
    np.seterr(all="ignore")
    rows = {
        "F32": struct.pack("<7I", *EXTREME_F32) + rng.randbytes(4 * 30),
        "F16": struct.pack("<7H", *EXTREME_F16) + rng.randbytes(2 * 30),
        "BF16": struct.pack("<4H", 0x8000, 0x0001, 0x7F80, 0xFFC1) + rng.randbytes(2 * 33),
        "MXFP4": b"".join(bytes([scale]) + rng.randbytes(16) for scale in EXTREME_E8M0),
        **{name: scaled_blocks(rng, name) for name in SCALE_OFFSETS},
    }
    vectors = [ggml_vector(name, row) for name, row in rows.items()]
    vectors += [nvfp4_vector(rng, scale_2) for scale_2 in NVFP4_SECOND_SCALES]
    vectors += [
        scaled_vector(name, rows[name], 1.9931e-4) for name in ("BF16", "F32", "Q8_0", "Q4_K")
    ]
    vectors.append(fp4_blocks_vector(rng))
    TARGET.write_text("[\n" + ",\n".join(map(json.dumps, vectors)) + "\n]\n")
    print(f"wrote {len(vectors)} rows to {TARGET.name}")


if __name__ == "__main__":
    main()
