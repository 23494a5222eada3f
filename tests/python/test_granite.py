"""`replay` serves real routing from a real model's file."""

import fcntl
import subprocess
from pathlib import Path

import pytest

import bundled
import expert_files

pytestmark = pytest.mark.full

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
STEPS, LAYERS, EXPERTS, TOP_K, EXPERT_MIB = 200, 24, 32, 8, 3
SLOTS = 24


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(MODEL, name) for name in ("config.json", "model.safetensors")]
    return Path(paths[0]).parent


def test_served_bytes_equal_the_safetensors_package(cli, folder, tmp_path):
    banks = expert_files.granite_banks(folder, LAYERS)
    # A bytearray compares with an array's buffer by memcmp, which 120 GB needs.
    served = bytearray(EXPERT_MIB << 20)
    routing = bundled.granite_routing(STEPS)
    assert routing.shape == (STEPS, LAYERS, TOP_K)
    trace = expert_files.save_trace(tmp_path / "trace.jsonl", routing, EXPERTS)
    cache_mib = (LAYERS * SLOTS + 2 * TOP_K) * EXPERT_MIB
    arguments = cli.replay_arguments(folder, trace, SLOTS, cache_mib, out="/dev/stdout")

    with subprocess.Popen([cli.binary, *arguments], stdout=subprocess.PIPE) as child:
        try:
            fcntl.fcntl(child.stdout, fcntl.F_SETPIPE_SZ, 1 << 20)
            for step, layers in enumerate(routing.tolist()):
                for layer, ids in enumerate(layers):
                    for expert in ids:
                        place = f"step {step}, layer {layer}, expert {expert}"
                        if child.stdout.readinto(served) != len(served):
                            pytest.fail(f"the output ends at {place}")
                        if served != banks[layer][expert].data:
                            pytest.fail(f"wrong bytes at {place}")
            assert child.stdout.read(100) == b""
            assert child.wait() == 0
        finally:
            child.kill()
