"""The examples of docs/python.md, run in their order."""

import os
import re
import subprocess

import pytest

import bundled
from support import free_port

PAGE = (bundled.ROOT / "docs/python.md").read_text()


@pytest.mark.parametrize("with_torch", [False, pytest.param(True, marks=pytest.mark.full)])
def test_examples(run_python, binary, direct_io, tmp_path, with_torch):
    if not direct_io:
        pytest.skip("this model requires direct I/O")
    [synth] = re.findall(r"^understage (synth [^#]*)", PAGE, re.MULTILINE)
    subprocess.run([binary, *synth.split()], cwd=tmp_path, check=True, capture_output=True)
    page = PAGE if with_torch else PAGE.partition("## More than one GPU")[0]
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    one_rank = {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    one_rank.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    output = run_python("-c", "\n".join(examples), cwd=tmp_path, env={**os.environ, **one_rank})
    assert output.startswith("(4, 2, 24, 256)\n")
    assert "tokens has -1" in output
