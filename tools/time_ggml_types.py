#!/usr/bin/env python3
"""Times ggml's product of a row and a vector for each type of weight, in the processor's cache.

It prints each type's time for one weight, with Q4_K's as 1. `estimate` has the result in
src/bin/understage/estimate/work.rs. It needs llama-cpp-python, built for this processor.
"""

from __future__ import annotations

import argparse
import ctypes
import time
from pathlib import Path

import llama_cpp
from gguf import GGMLQuantizationType

# These are for activations and indices, and have no product.
OTHERS = {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64"}
TYPES = [kind.name for kind in GGMLQuantizationType if kind.value < 40 and kind.name not in OTHERS]
WEIGHTS, CALLS = 1 << 16, 50
Pointer, Size = ctypes.c_void_p, ctypes.c_size_t
Product = ctypes.CFUNCTYPE(
    None, ctypes.c_int, Pointer, Size, Pointer, Size, Pointer, Size, ctypes.c_int
)


class Traits(ctypes.Structure):
    _fields_ = [("from_float", Pointer), ("product", Product)]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    ggml = ctypes.CDLL(str(Path(llama_cpp.__file__).parent / "lib/libggml-cpu.so"))
    ggml.ggml_cpu_init()
    ggml.ggml_get_type_traits_cpu.restype = ctypes.POINTER(Traits)
    # These bytes are an ordinary number in every type.
    row, vector, result = (ctypes.create_string_buffer(b"\x31" * 4 * WEIGHTS) for _ in range(3))

    def seconds(name: str) -> float:
        product = ggml.ggml_get_type_traits_cpu(GGMLQuantizationType[name].value).contents.product
        started = time.perf_counter()
        for _ in range(CALLS):
            product(WEIGHTS, result, 0, row, 0, vector, 0, 1)
        middle = time.perf_counter()
        # Takes off what the calls themselves cost.
        for _ in range(CALLS):
            product(0, result, 0, row, 0, vector, 0, 1)
        calls[name].append(time.perf_counter() - middle)
        return middle - started

    calls: dict[str, list[float]] = {name: [] for name in TYPES}
    best = {name: min(seconds(name) for _ in range(40)) - min(calls[name]) for name in TYPES}
    print(f"Q4_K takes {CALLS * WEIGHTS / best['Q4_K']:.3g} weights a second on one core")
    print(", ".join(f'("{name}", {best[name] / best["Q4_K"]:.1f})' for name in TYPES))


if __name__ == "__main__":
    main()
