"""llama-server with served experts on software Vulkan."""

import json
import os
import subprocess
import urllib.error
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from servers import DIRECT, server
from tiny_ggufs import gpt_oss

CONFIG = """
io.reader = "pread"
experts = { slots = 5, sharing = "layer", gpu_cache_mib = 1, gpu_min_tokens = 32 }
"""
PROMPTS = [[40 + (seed + position * position) % 80 for position in range(64)] for seed in range(5)]


@pytest.fixture(params=["OLDEST_GPU_HOST", "LLAMA_PREFIX"])
def start(request, launcher, tmp_path):
    host = Path(os.environ[request.param])
    model = gpt_oss().with_words(context_length=8192).save(tmp_path / "model.gguf")
    source, built = Path(__file__).with_name("troubles.c"), tmp_path / "troubles.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-w", f"-I{host}/include", source, "-o", built], check=True
    )
    environment = {"GGML_VK_VISIBLE_DEVICES": "0", "TROUBLES": str(tmp_path)}

    @contextmanager
    def started(*flags):
        front, stats = launcher(config=CONFIG)
        preload = ["sh", "-c", 'LD_PRELOAD="$LD_PRELOAD:$0" exec "$@"', built]
        command = [host / "bin/llama-server", "-m", model, "-fa", "off", "-np", 1, *flags]
        with server([*front, *preload, *command], tmp_path / "log", env=environment) as running:
            yield running
        assert json.loads(stats.read_text())["device_expert_pairs"] > 0

    return started


def likeliest(running):
    """For each prompt, the log-probabilities of its likeliest next tokens."""
    answers = [running.answer(prompt, n_predict=1, n_probs=8) for prompt in PROMPTS]
    tops = [answer["completion_probabilities"][0]["top_logprobs"] for answer in answers]
    return np.array([[token["logprob"] for token in top] for top in tops])


def test_two_runs_give_the_same_tokens_in_a_large_context_and_pass(start, tmp_path):
    runs = []
    for _ in range(2):
        with start() as running:
            runs.append(
                [running.tokens(prompt, n_predict=16, ignore_eos=True) for prompt in PROMPTS[:3]]
            )
            assert running.context() == 8192
    assert runs[0] == runs[1]
    assert "reads the experts once for 4096 tokens" in (tmp_path / "log").read_text()


def test_cancels_read_errors_and_a_full_gpu_leave_it_answering_rightly(start, tmp_path):
    with start("-c", 512) as running:
        expected = likeliest(running)

        def check():
            assert np.median(np.abs(likeliest(running) - expected).max(axis=1)) < 0.1

        body = {"prompt": PROMPTS[0], "n_predict": 400, "ignore_eos": True, "stream": True}
        address = f"http://127.0.0.1:{running.port}/completion"
        with DIRECT.open(address, json.dumps(body).encode(), timeout=240) as stream:
            assert stream.readline()
        check()

        (tmp_path / "disk").touch()
        for prompt in (PROMPTS[1], PROMPTS[2][:4]):
            with pytest.raises(urllib.error.HTTPError, match="500"):
                running.answer(prompt)
        (tmp_path / "disk").unlink()
        check()

        (tmp_path / "gpu").touch()
        # It needs more working memory than any prompt before.
        running.answer(PROMPTS[0] * 2, n_predict=1)
        check()
    log = (tmp_path / "log").read_text()
    assert "Input/output error" in log
    assert "it has no room for" in log
