"""The Python examples of docs/embedding.md, run in their order."""

import os
import subprocess

import pytest

import manual
from support import free_port


@pytest.mark.parametrize("with_torch", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "examples", manual.editions("embedding.md", "python", released_as="python.md")
)
def test_examples(run_python, binary, direct_io, tmp_path, examples, with_torch):
    if not direct_io:
        pytest.skip("this model requires direct I/O")
    synth = [binary, "synth", "deepseek", "model.gguf"]
    subprocess.run(synth, cwd=tmp_path, check=True, capture_output=True)
    script = "\n".join(each for each in examples if with_torch or "import torch" not in each)
    one_rank = {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    one_rank.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    output = run_python("-c", script, cwd=tmp_path, env={**os.environ, **one_rank})
    assert output.startswith("(4, 2, 24, 256)\n")
    assert "tokens has -1" in output
