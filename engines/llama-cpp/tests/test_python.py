"""`understage.llama_cpp`. Each test has a process of its own, because enabling lasts for good."""

import ctypes
import json
import mmap
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest

from tiny_ggufs import deepseek41, qwen3, qwen4exp

PRELUDE = """
import itertools, json, sys
import llama_cpp, understage

path = sys.argv[1]

def generate(model, prompt, count):
    return list(itertools.islice(model.generate(prompt, temp=0), count))
"""


def run(script, path):
    command = [sys.executable, "-c", PRELUDE + script, path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)


def cached_pages(path):
    """For each page of the file, whether it is in the page cache."""
    mapped = np.memmap(path, mode="r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    arguments = map(ctypes.c_void_p, (mapped.ctypes.data, len(mapped), pages.ctypes.data))
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return pages & 1


def test_granite_stays_within_its_figure_and_out_of_the_page_cache(granite):
    path = granite("Q8_0")
    experts = [t for t in gguf.GGUFReader(path).tensors if "_exps" in t.name]
    spans = [(t.data_offset // mmap.PAGESIZE, t.n_bytes // mmap.PAGESIZE) for t in experts]
    script = """
understage.llama_cpp.enable(memory="700MiB")
model = llama_cpp.Llama(path, n_ctx=256, verbose=False)
text = model("The capital of France is", max_tokens=8, temperature=0)["choices"][0]["text"]
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps([text, int(peak) >> 10, understage.llama_cpp.stats().expert_evictions]))
"""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    text, peak_mib, evictions = run(script, path)
    assert "Paris" in text
    assert evictions > 0
    assert peak_mib <= 700
    # The kernel caches a file in pieces of up to 2 MiB, which may straddle a tensor's end.
    cached = cached_pages(path)
    pages = sum(cached[start : start + count].sum() for start, count in spans)
    assert pages < sum(count for _, count in spans) // 20


@pytest.mark.parametrize("build", [qwen4exp, deepseek41])
def test_a_lazy_table_is_served_too(build, tmp_path):
    script = """
# This is how the default treats a table of more than 4 GiB.
defaults = llama_cpp.llama_model_default_params()
defaults.lazy_mode = llama_cpp.LLAMA_LAZY_MODE_ON
llama_cpp.llama_cpp.llama_model_default_params = lambda: defaults

def tokens():
    return generate(llama_cpp.Llama(path, verbose=False), [5, 80, 9, 33], 12)

results = [tokens()]
for config in {"experts": {"layers": []}, "rows": {"cache_mib": 1}}, {"experts": {"slots": 5}}:
    understage.llama_cpp.enable(config=config)
    results += [tokens(), vars(understage.llama_cpp.stats())]
print(json.dumps(results))
"""
    stock, with_table, first, with_both, second = run(script, build().save(tmp_path / "model.gguf"))
    assert stock == with_table == with_both
    assert (first["expert_requests"], first["reads"] > 0) == (0, True)
    assert second["expert_evictions"] > 0


@pytest.mark.parametrize("build", [qwen4exp, deepseek41])
def test_a_disk_cache_serves_the_next_process(build, tmp_path):
    script = """
rows = {"cache_mib": 0, "disk_cache": f"{path}.cache", "disk_cache_size": "8MiB"}
understage.llama_cpp.enable(config={"rows": rows})
model = llama_cpp.Llama(path, verbose=False)
print(json.dumps([generate(model, [5, 80, 9, 33], 12), vars(understage.llama_cpp.stats())]))
"""
    path = build().save(tmp_path / "model.gguf")
    (tokens, first), (again, second) = run(script, path), run(script, path)
    assert tokens == again
    assert first["rows_from_disk_cache"] == 0 < second["rows_from_disk_cache"]


def test_a_split_model_with_hashed_names_has_a_disk_cache(tmp_path):
    script = """
rows = {"cache_mib": 0, "disk_cache": f"{path}.cache", "disk_cache_size": "8MiB"}
understage.llama_cpp.enable(config={"rows": rows})
generate(llama_cpp.Llama(path, verbose=False), [5, 80, 9, 33], 12)
print(understage.llama_cpp.stats().rows_from_disk_cache)
"""
    first = qwen4exp().save(tmp_path / "model.gguf", split_max_tensors=9, small_first_shard=True)
    for number, part in enumerate(tmp_path.glob("*.gguf")):
        part.symlink_to(part.rename(tmp_path / f"{number:064x}"))
    assert run(script, first) == 0 < run(script, first)


@pytest.mark.parametrize("change", ["os.remove(path)", "os.rename(f'{path}.copy', path)"])
def test_a_model_that_has_lost_its_name_is_served_beside_another(tmp_path, change):
    script = f"""
import os, shutil
for name in ("copy", "other"):
    shutil.copy(path, f"{{path}}.{{name}}")
understage.llama_cpp.enable(config={{"experts": {{"slots": 5}}}})
first = llama_cpp.Llama(path, verbose=False)
{change}
tokens = [generate(first, [5, 80, 9], 6)]
second = llama_cpp.Llama(f"{{path}}.other", verbose=False)
print(json.dumps(tokens + [generate(model, [5, 80, 9], 6) for model in (second, first)]))
"""
    before, other, after = run(script, qwen3().save(tmp_path / "model.gguf"))
    assert before == other == after


def test_an_overwritten_model_fails_alone_and_stays_failed(tmp_path):
    script = """
import shutil
shutil.copy(path, f"{path}.other")
understage.llama_cpp.enable(config={"experts": {"slots": 5}})
models = [llama_cpp.Llama(name, verbose=False) for name in (path, f"{path}.other")]

def outcomes():
    for model in models:
        try:
            yield generate(model, [5, 80, 9], 6)
        except RuntimeError:
            yield None

before = list(outcomes())
with open(path, "r+b") as file:
    file.seek(-4, 2)
    file.write(b"edit")
after = list(outcomes())
models.append(llama_cpp.Llama(f"{path}.other", verbose=False))
print(json.dumps([before, after, list(outcomes())]))
"""
    (tokens, _), after, reopened = run(script, qwen3().save(tmp_path / "model.gguf"))
    assert len(tokens) == 6
    assert after == [None, tokens]
    assert reopened == [None, tokens, tokens]


def test_a_recording_goes_on_beside_a_second_model(tmp_path):
    script = """
understage.llama_cpp.enable(config={"experts": {"slots": 5, "record": f"{path}.trace"}})
first = llama_cpp.Llama(path, verbose=False)
first.eval([5, 80, 9])
second = llama_cpp.Llama(path, verbose=False)
first.eval([33, 7])
print(json.dumps([json.loads(line) for line in open(f"{path}.trace")]))
"""
    header, *steps = run(script, qwen3().save(tmp_path / "model.gguf"))
    assert (header["version"], [type(step) for step in steps]) == (1, [list] * 5)


def test_refusals_name_their_cause(granite):
    script = """
def refusal(work):
    try:
        work()
    except understage.ConfigError as error:
        return str(error)

enable = understage.llama_cpp.enable
settings = [{"memory": "lots"}, {"config": {"device": "cuda"}}, {"config": "missing.toml"}]
messages = [refusal(lambda: enable(**each)) for each in settings]
enable(memory="700MiB")
messages.append(refusal(lambda: llama_cpp.Llama(path, n_ctx=32768, verbose=False)))
print(json.dumps(messages))
"""
    causes = ["memory is `lots`", "device is set", "missing.toml", "expected at least"]
    for message, cause in zip(run(script, granite("Q8_0")), causes, strict=True):
        assert cause in message


@pytest.mark.parametrize("option", ["use_mmap=False", "use_mlock=True", "n_gpu_layers=-1"])
def test_options_that_would_read_every_expert_are_set_aside(granite, option):
    script = f"""
understage.llama_cpp.enable(memory="700MiB")
model = llama_cpp.Llama(path, verbose=False, {option})
text = model("The capital of France is", max_tokens=2, temperature=0)["choices"][0]["text"]
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps([text, int(peak) >> 10 <= 700]))
"""
    assert run(script, granite("Q8_0")) == [" Paris", True]


def test_a_new_context_keeps_the_experts_and_a_prompt_is_one_pass(tmp_path):
    script = """
understage.llama_cpp.enable(always=True)
first = llama_cpp.Llama(path, n_ctx=2048, verbose=False)
first.eval([position % 200 for position in range(2000)])
before = understage.llama_cpp.stats()
llama_cpp.llama_init_from_model(first.model, first.context_params)
first.reset()
first.eval([position % 200 for position in range(2000)])
after = understage.llama_cpp.stats()
print(json.dumps([before.expert_requests, before.expert_misses, after.expert_misses]))
"""
    requests, misses, misses_after = run(script, qwen3().save(tmp_path / "model.gguf"))
    assert misses_after == misses <= requests <= 4 * 16


def test_a_request_fails_while_the_figure_cannot_be_held_and_the_model_lives(tmp_path):
    script = """
understage.llama_cpp.enable(memory="300MiB", always=True)
model = llama_cpp.Llama(path, verbose=False)
tokens = generate(model, [5, 80, 9], 4)
held = b"x" * (300 << 20)
try:
    for _ in range(1000):
        generate(model, [5, 80, 9], 4)
except RuntimeError:
    del held
    print(json.dumps(generate(model, [5, 80, 9], 4) == tokens))
"""
    assert run(script, qwen3().save(tmp_path / "model.gguf"))
