"""A published model through transformers: within its memory, in a chat, and behind the server."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import free_port

pytestmark = pytest.mark.full

FOLDER = Path(__file__).parents[1]
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
COMMAND = ["-m", "understage.transformers"]


def test_the_stock_tokens_within_the_figure(run_python):
    def generate(side):
        job = json.dumps([side, 1700, 1, 6])
        return json.loads(run_python(FOLDER / "bench_generate.py", "--generate", job))

    stock, served = generate("stock"), generate("understage")
    assert served["tokens"] == stock["tokens"]
    assert served["peak_rss_mib"] <= 1700 < stock["peak_rss_mib"]
    assert served["hints_used"] > 0


def test_a_long_prompt_reads_each_expert_once_and_gives_its_memory_back(run_python):
    program = f"""
import json, time, torch, understage.transformers
model = understage.transformers.load({MODEL!r}, memory="1900MiB")
engine = understage.transformers.engine_of(model)
model.generate(torch.tensor([[7, 8]]), max_new_tokens=1)
first_bytes, first_reads = engine.slot_bytes, engine.stats().experts_read
model.generate(torch.arange(100, 700)[None], max_new_tokens=1)
reads = engine.stats().experts_read - first_reads
model.generate(torch.tensor([[7, 8]]), max_new_tokens=1)
deadline = time.monotonic() + 30
while engine.slot_bytes < 0.85 * first_bytes and time.monotonic() < deadline:
    time.sleep(0.1)
print(json.dumps([reads, engine.slot_bytes / first_bytes]))
"""
    reads, share_of_slots = json.loads(run_python("-c", program))
    assert reads <= 24 * 32
    assert share_of_slots >= 0.85


def test_example(run_python):
    example = FOLDER / "generate.py"
    output = run_python(example, "In one word: what is the capital of France?", "--tokens", 3)
    assert "Paris" in output
    assert "expert hits" in output.splitlines()[-1]


def test_a_chat_remembers_its_turns():
    lines = "In one word: what is the capital of France?\n\nAnd of Italy? One word.\n"
    options = ["--memory", "3GiB", "--system", "Be brief.", "--max-tokens", 5]
    command = [sys.executable, *COMMAND, "chat", MODEL, *map(str, options)]
    chat = subprocess.run(command, input=lines, capture_output=True, text=True, check=True)
    assert "Warning" not in chat.stderr
    assert "[transformers]" not in chat.stderr
    first, second = chat.stdout.splitlines()
    assert "Paris" in first
    assert "Rome" in second


@pytest.fixture
def client(tmp_path):
    import openai

    port = free_port()
    options = ["--memory", "3GiB", "--port", str(port), "--parallel", "3"]
    command = [sys.executable, *COMMAND, "serve", MODEL, *options]
    log = tmp_path / "log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while f"running on http://127.0.0.1:{port}" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            assert "understage: " in log.read_text()
            direct = openai.DefaultHttpxClient(trust_env=False)
            yield openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="-", http_client=direct
            )
        finally:
            server.terminate()


def test_the_server_streams_three_chats_at_once(client):
    arrivals = []

    def chat(country):
        question = f"Name the capital of {country}, and then describe it at length."
        messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": question}]
        text = ""
        options = {"model": MODEL, "max_tokens": 16, "temperature": 0, "stream": True}
        for chunk in client.chat.completions.create(messages=messages, **options):
            if chunk.choices and (piece := chunk.choices[0].delta.content):
                arrivals.append(country)
                text += piece
        return text

    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
    with ThreadPoolExecutor(3) as threads:
        for text, capital in zip(threads.map(chat, capitals), capitals.values()):
            assert capital in text
    last_start = max(map(arrivals.index, capitals))
    assert set(arrivals[last_start:]) == set(capitals), "one chat ended before another began"
