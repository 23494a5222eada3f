"""`serve` and `chat` on a tiny model."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import tiny_models
from support import free_port

pytestmark = pytest.mark.full

COMMAND = [sys.executable, "-m", "understage.transformers"]


def save(family, folder, **options):
    """With a tokenizer whose words are the numbers below 500."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(512)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(tiny_models.save(family, folder, **options))
    transformers.GenerationConfig(do_sample=True).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save("mixtral", tmp_path_factory.mktemp("mixtral"))


@contextmanager
def serving(folder, log, *options):
    port = free_port()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(prompt="5 80 9", **fields):
        body = json.dumps({"model": str(folder), "prompt": prompt, "max_tokens": 12, **fields})
        headers = {"Content-Type": "application/json"}
        url = f"http://127.0.0.1:{port}/v1/completions"
        with direct.open(urllib.request.Request(url, body.encode(), headers), timeout=300) as reply:
            return json.load(reply)["choices"][0]["text"]

    command = [*COMMAND, "serve", folder, "--host", "127.0.0.1", "--port", str(port), *options]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as child:
        try:
            while "running on http" not in log.read_text():
                assert child.poll() is None, log.read_text()
                time.sleep(0.2)
            yield SimpleNamespace(complete=complete, child=child)
        finally:
            child.kill()


def peak_mib(child):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())[1]) >> 10


def test_seeds_long_prompts_and_the_end(mixtral, tmp_path):
    with serving(mixtral, tmp_path / "log", "--parallel", "4") as server:

        def sample(seed):
            return server.complete(temperature=1.5, **({"seed": seed} if seed else {}))

        alone = sample(7)
        after_the_seed = sample(None)
        assert sample(7) == alone
        assert sample(None) != after_the_seed
        with ThreadPoolExecutor(6) as threads:
            assert list(threads.map(sample, [None, 7] * 6))[1::2] == [alone] * 6

        before = peak_mib(server.child)
        with pytest.raises(urllib.error.HTTPError, match="400"):
            server.complete("1 " * 2_000_000)
        assert peak_mib(server.child) - before < 100

        server.child.terminate()
        assert server.child.wait(timeout=60) == 143
    assert "experts were in memory" in (tmp_path / "log").read_text().splitlines()[-1]


def test_a_touch_changes_nothing_and_an_edit_ends_the_server(mixtral, tmp_path):
    folder = shutil.copytree(mixtral, tmp_path / "model")
    weights = folder / "model.safetensors"
    with serving(folder, tmp_path / "log") as server:
        answer = server.complete(temperature=0)
        subprocess.run(["touch", weights], check=True)
        time.sleep(1)
        assert server.complete(temperature=0) == answer
        with open(weights, "r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"edit")
        with pytest.raises(urllib.error.HTTPError, match="503") as failure:
            server.complete(temperature=0)
        assert b"model.safetensors: its mtime changed" in failure.value.read()
        assert server.child.wait(timeout=60) == 1


def test_the_disk_cache_is_written_when_the_server_is_stopped(tmp_path):
    folder = save("qwen4_exp_text", tmp_path / "model")
    config = tmp_path / "config.toml"
    config.write_text('rows = { disk_cache = "cache", disk_cache_size = "8MiB" }')
    with serving(folder, tmp_path / "log", "--config", config) as server:
        server.complete()
        empty = (tmp_path / "cache").stat().st_size
        server.child.terminate()
        server.child.wait(timeout=60)
    assert (tmp_path / "cache").stat().st_size > empty


@pytest.mark.parametrize("family", ["qwen4_exp", "mixtral"])
def test_a_model_that_keeps_a_requests_positions_is_not_run_in_parallel(tmp_path, family):
    from understage.transformers._runner import Runner

    import understage

    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    options = {"rope_parameters": rope, "head_dim": 16} if family == "mixtral" else {}
    model = understage.transformers.load(tiny_models.save(family, tmp_path), **options)
    with pytest.raises(understage.UnsupportedError, match="--parallel would mix up requests"):
        Runner(model, None, threads=2)


def test_another_transformers_is_refused(mixtral, monkeypatch):
    import understage.transformers

    monkeypatch.setattr("transformers.__version__", "5.28.0")
    with pytest.raises(understage.UnsupportedError, match=r"5\.27, found 5\.28\.0"):
        understage.transformers.load(mixtral)
