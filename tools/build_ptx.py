#!/usr/bin/env python3
"""Compiles the CUDA kernels to the PTX that the crate embeds, so that builds need no toolkit.

It needs NVRTC, at the version in tools/requirements-ptx.txt, and no GPU.
"""

from __future__ import annotations

import argparse
import ctypes
import re
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = [ROOT / "src/device/cuda/expand_rows.cu", ROOT / "src/tooling/selftest/read_slots.cu"]

# A driver refuses PTX from a newer compiler than itself, so this is the oldest of CUDA 12.
PACKAGE = "nvidia-cuda-nvrtc-cu12"
VERSION = "12.0.140"

# Values must have the host's bits, so each operation is rounded by itself and keeps subnormals.
EXACT_ARITHMETIC = ["--fmad=false", "--ftz=false"]
# The assembler may fuse an operation that names no rounding mode.
INEXACT_INSTRUCTION = re.compile(rb"\.ftz\b|\b(fma|mad)\.\S*f32|\b(add|sub|mul)\.f32")


def load_nvrtc() -> ctypes.CDLL:
    """Loads by path, because a search by name may find a toolkit's library or torch's."""
    remedy = f"run: {sys.executable} -m pip install {PACKAGE}=={VERSION}"
    try:
        package = metadata.distribution(PACKAGE)
    except metadata.PackageNotFoundError:
        sys.exit(f"{PACKAGE} is not installed; {remedy}")
    if package.version != VERSION:
        sys.exit(f"{PACKAGE} is at {package.version}, expected {VERSION}; {remedy}")
    nvrtc = ctypes.CDLL(str(package.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
    return nvrtc


def check(nvrtc: ctypes.CDLL, status: int) -> None:
    if status != 0:
        sys.exit(f"NVRTC failed: {nvrtc.nvrtcGetErrorString(status).decode()}")


def fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, product: str) -> bytes:
    size = ctypes.c_size_t()
    check(nvrtc, nvrtc[f"nvrtcGet{product}Size"](program, ctypes.byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
    check(nvrtc, nvrtc[f"nvrtcGet{product}"](program, buffer))
    return buffer.raw


def compile_kernel(nvrtc: ctypes.CDLL, path: Path, architecture: str, product: str) -> bytes:
    program = ctypes.c_void_p()
    source = path.read_bytes()
    name = path.name.encode()
    check(nvrtc, nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, name, 0, None, None))
    try:
        flags = [f"--gpu-architecture={architecture}", *EXACT_ARITHMETIC]
        options = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
        status = nvrtc.nvrtcCompileProgram(program, len(options), options)
        sys.stderr.write(fetch(nvrtc, program, "ProgramLog").rstrip(b"\0").decode())
        check(nvrtc, status)
        return fetch(nvrtc, program, product)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def build(nvrtc: ctypes.CDLL, source: Path, only_compare: bool) -> None:
    ptx = compile_kernel(nvrtc, source, "compute_75", "PTX").rstrip(b"\0\n") + b"\n"
    if found := INEXACT_INSTRUCTION.search(ptx):
        sys.exit(f"the PTX has {found[0].decode()}, which may round differently from the host")
    # PTX alone never meets the assembler, whose faults would otherwise wait for a GPU.
    for architecture in ("sm_75", "sm_90"):
        if not compile_kernel(nvrtc, source, architecture, "CUBIN").startswith(b"\x7fELF"):
            sys.exit(f"{source.name} did not assemble for {architecture}")

    target = source.with_suffix(".ptx")
    shown = target.relative_to(ROOT)
    if not only_compare:
        target.write_bytes(ptx)
        print(f"wrote {shown}")
    elif target.exists() and target.read_bytes() == ptx:
        print(f"{shown} is up to date")
    else:
        sys.exit(f"{shown} does not match {source.name}; run tools/build_ptx.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare instead of writing")
    arguments = parser.parse_args()
    nvrtc = load_nvrtc()
    for source in SOURCES:
        build(nvrtc, source, arguments.check)


if __name__ == "__main__":
    main()
