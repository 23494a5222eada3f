"""One plug-in under every build: old, new and static, and ones that have been broken on purpose."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from servers import server
from tiny_ggufs import qwen3

OTHERS = [Path(folder) for folder in os.environ["OTHER_HOSTS"].split(":")]
PREFIXES = [Path(os.environ["LLAMA_PREFIX"]), *(f for f in OTHERS if (f / "conda-meta").is_dir())]
[OLD_PACKAGE] = [folder for folder in OTHERS if (folder / "llama_cpp").is_dir()]
SOURCE = Path(__file__).with_name("logits.c")


@pytest.fixture(scope="session")
def static_driver(tmp_path_factory):
    path = tmp_path_factory.mktemp("static") / "logits"
    libraries = [OLD_PACKAGE / "static/libllama.a", "-lstdc++", "-lm", "-fopenmp"]
    subprocess.run(
        ["cc", SOURCE, f"-I{OLD_PACKAGE}/include", "-w", "-o", path, *libraries], check=True
    )
    return path


@pytest.mark.parametrize("prefix", PREFIXES, ids=lambda prefix: prefix.name)
@pytest.mark.parametrize(
    "flags", [[], ["--no-mmap", "--mlock", "-fit", "off"]], ids=["mapped", "unmapped"]
)
def test_a_server_gives_its_own_tokens(launcher, prefix, granite, tmp_path, flags):
    command = [
        prefix / "bin/llama-server",
        "-m",
        granite("Q4_K_M"),
        "--no-repack",
        "-c",
        256,
        "-t",
        2,
    ]
    question = {"prompt": "The capital of France is", "n_predict": 3, "n_probs": 3}
    with server(command, tmp_path / "log") as alone:
        expected = alone.answer(**question)["completion_probabilities"]
    start, stats = launcher(config="", memory="500MiB")
    with server([*start, *command, *flags], tmp_path / "log") as served:
        assert served.answer(**question)["completion_probabilities"] == expected
        assert max(served.mib("VmHWM")) <= 500
    assert json.loads(stats.read_text())["expert_evictions"] > 0
    assert ("set aside" in served.log.read_text()) == bool(flags)


def test_the_old_python_package_gives_its_own_logits(granite):
    script = """
import sys, llama_cpp, understage
def logits(**options):
    model = llama_cpp.Llama(sys.argv[1], n_ctx=256, logits_all=True, verbose=False, **options)
    model.eval([5, 80, 9, 33])
    return model.scores[:4].tolist()
alone = logits()
understage.llama_cpp.enable(config={"experts": {"slots": 8}})
assert logits() == alone == logits(use_mlock=True, use_mmap=False)
print(llama_cpp.__version__, understage.llama_cpp.stats().expert_evictions > 0)
"""
    site = Path(importlib.util.find_spec("understage").origin).parents[1]
    environment = {**os.environ, "PYTHONPATH": f"{site}:{OLD_PACKAGE}"}
    command = [sys.executable, "-c", script, granite("Q8_0")]
    version, has_served = subprocess.check_output(command, env=environment, text=True).split()
    assert (version in OLD_PACKAGE.name, has_served) == (True, "True")


def test_a_static_build_gives_its_own_logits(compare, static_driver, tmp_path):
    models = [qwen3().save(tmp_path / "model.gguf")] * 2
    assert compare(static_driver, "-x", 2, *models).stats["expert_evictions"] > 0


@pytest.mark.parametrize(
    ("name", "advice"), [("logits", "-DBUILD_SHARED_LIBS=ON"), ("ollama", "Ollama 0.30 or later")]
)
def test_a_stripped_static_build_is_refused(launch, static_driver, tmp_path, name, advice):
    subprocess.run(["strip", static_driver, "-o", tmp_path / name], check=True)
    run = launch(tmp_path / name, qwen3().save(tmp_path / "model.gguf"))
    assert (run.status, run.stdout) == (1, b"")
    assert advice in run.stderr.splitlines()[-1]


def test_a_plugin_in_a_folder_with_a_space(launch, binary, driver, tmp_path):
    plugin = shutil.copy(binary.with_name("libunderstage_ggml.so"), tmp_path / "my plug:in.so")
    run = launch(
        driver, qwen3().save(tmp_path / "model.gguf"), env={"UNDERSTAGE_PLUGIN": str(plugin)}
    )
    assert run.stats["expert_evictions"] > 0


# Each takes the place of one of ggml's functions.
FAULTS = {
    "checking the layout of its tensors": "long ggml_tensor_overhead(void) { return 400; }",
    "probing a device: it crashed": "int ggml_backend_dev_supports_buft(void) { abort(); }",
    "probing a backend: ggml_backend_guid": "long ggml_backend_guid(void) { return 0; }",
    "a sample by itself: it crashed": "int ggml_backend_sched_new(void) { return *(int *)8; }",
    "bits differ": "int ggml_backend_graph_compute(void) { return 0; }",
}


@pytest.mark.parametrize("step", FAULTS)
def test_a_ggml_that_breaks_an_assumption_is_refused_by_step(
    launch, programs, drivers, tmp_path, step
):
    libraries, broken = programs.parent / "lib", tmp_path / "broken.so"
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries},--no-as-needed", "-lllama"]
    command = ["cc", "-shared", "-fPIC", "-w", "-xc", "-", "-o", broken, *linking]
    subprocess.run(command, input=FAULTS[step].encode(), check=True)
    preloaded = ["sh", "-c", 'LD_PRELOAD=$LD_PRELOAD:$0 exec "$@"', broken]
    run = launch(*preloaded, drivers["conda-forge"], qwen3().save(tmp_path / "model.gguf"))
    assert (run.status, run.stdout) == (1, b"")
    assert all(words in run.stderr.splitlines()[-1] for words in ("self-test", step, "9222"))
