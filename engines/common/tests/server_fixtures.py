"""What the tests of vLLM and SGLang share. tools/test-servers loads it before either server."""

import os
from importlib import metadata

import pytest
from packaging.requirements import Requirement

# A server reads these when it is imported. Without the first, vLLM points a socket at a public
# address to learn its own.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    # The servers then run on the CPU, and their Triton kernels in Triton's interpreter.
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
)

import checkpoints


@pytest.fixture(scope="session")
def qwen_folders(tmp_path_factory):
    return checkpoints.save_qwens(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def engram_folders(tmp_path_factory):
    return checkpoints.save_engrams(tmp_path_factory.mktemp("engram"))


def assert_pins_are_met(server):
    """That the installed torch and transformers are ones that the server asks for."""
    pins = [Requirement(line) for line in metadata.requires(server)]
    pins = [pin for pin in pins if pin.name in ("torch", "transformers") and pin.marker is None]
    assert len(pins) == 2
    for pin in pins:
        assert metadata.version(pin.name) in pin.specifier, pin
