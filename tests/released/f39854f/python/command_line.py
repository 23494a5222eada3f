"""The command line of release f39854f: its flags, its output files and the keys of its JSON.

UNDERSTAGE names the binary. Files are written under the current folder. A later release may add
keys, but not drop one or change its type.
"""

# It uses unittest, because a later pytest could demand an edit.
# ruff: noqa: PT009

import gzip
import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import model

RELEASE = Path(__file__).resolve().parent.parent
NUMBER = (int, float)
NULL = type(None)


class IfMeasured:
    """A key that is absent or null where the machine cannot give it."""

    def __init__(self, shape):
        self.shape = shape


def keys(kind, names):
    return dict.fromkeys(names.split(), kind)


ENGINE = {
    **keys(str, "pipeline device backend reader decoder"),
    **keys(int, "alignment numa_node host_bytes cache_bytes device_bytes"),
    "direct_io": bool,
    "warnings": list,
}
TIMES = keys(NUMBER, "mean_us p50_us p99_us")
SERVING = {
    **keys(int, "reads bytes_read peak_rss_bytes"),
    "seconds": NUMBER,
    "engine": ENGINE,
    "stages": [{"actor": str, "count": int, "wait": TIMES, "service": TIMES}],
}
GATHER = {
    **SERVING,
    **keys(int, "tokens rows_from_cache"),
    **keys(NUMBER, "p50_us p99_us open_seconds"),
}
REPLAY = {**SERVING, **keys(int, "requests misses experts_read")}

BANK = {
    **keys(int, "layer experts top_k expert_bytes"),
    "planes": [{**keys(str, "name tensor encoding"), "bytes": int, "shape": [int]}],
}
PURPOSE = {"purpose": str, "bytes": int}
INSPECT = {
    "family": str,
    "requires_direct_io": bool,
    "tables": [{**keys(int, "layer rows heads width row_bytes bytes vocab_size"), "encoding": str}],
    "experts": [BANK],
    "chunk_experts": [BANK],
    "notes": list,
    "external_tensors": [{"name": str, "file": str, "start": int, "end": int}],
    "plan": {
        **keys(int, "host_bytes device_bytes"),
        "host": [PURPOSE],
        "device": [PURPOSE],
        "usable_host_bytes": (int, NULL),
        "refusal": (str, NULL),
    },
    "budgets": {
        "rows": [{"backend": str, "host_mib": int, "fits": (bool, NULL)}],
        "least_slots": int,
        "experts": [{**keys(int, "slots cache_mib host_mib"), "fits": (bool, NULL)}],
        "notes": list,
    },
}

LATENCY = keys(NUMBER, "tokens tokens_per_second p50_us p99_us")
SIDE = {**LATENCY, "reads": NUMBER}
SPEEDUP = {
    **keys(NUMBER, "best mmap"),
    **keys(IfMeasured(NUMBER), "freetoken pread"),
}
SCALE = {
    **keys(NUMBER, "time_ratio rss_ratio"),
    **keys(keys(NUMBER, "tokens table_bytes us_per_read rss_bytes"), "from to"),
}
RUN = {
    **keys(str, "workload text"),
    "request_tokens": NUMBER,
    "sides": {**keys(SIDE, "understage mmap"), **keys(IfMeasured(SIDE), "freetoken pread")},
    **keys(SPEEDUP, "speedup p50_speedup p99_speedup"),
}
LIMIT = {
    **keys(NUMBER, "tokens rows_per_second reads_per_second loop_reads_per_second"),
    **keys(NUMBER, "depth read_bytes ratio"),
    "fio_reads_per_second": (*NUMBER, NULL),
}
MIXED = {
    "text": str,
    **keys(NUMBER, "p99_ratio prefill_ratio"),
    **keys(LATENCY, "decode decode_alone prefill prefill_alone"),
}
FAMILY = {
    **keys(str, "family engine"),
    **keys(NUMBER, "table_bytes rows_per_token budget_bytes cache_bytes"),
    "runs": [RUN],
    "means": keys(SPEEDUP, "prefill decode batch"),
    "mixed": [MIXED],
    "scale": {"cache_bytes": NUMBER, "tokens": SCALE, "table": SCALE},
    "limit": IfMeasured(LIMIT),
    "cached": IfMeasured({**SIDE, **keys(NUMBER, "disk_read_p50_us ratio")}),
}
FP8 = {"codec": str, **keys(NUMBER, "rows decode_bytes_per_second memcpy_bytes_per_second ratio")}
TARGET = {"name": str, "met": bool, **keys((*NUMBER, NULL), "value at_least at_most")}
BENCH = {
    "machine": {"processor": (str, NULL), "cores": int, "kernel": (str, NULL)},
    "rounds": int,
    "families": [FAMILY],
    "fp8": [FP8],
    "targets": [TARGET],
    "notes": list,
}

DOCTOR = {
    "config": str,
    "checks": [{**keys(str, "name status summary"), "fix": (str, NULL), "facts": (dict, NULL)}],
}
# The facts of each check that every machine gives, and the types of the others.
FACTS = {
    "io_uring": {"available": bool},
    "direct_io": {"available": bool, "alignment": IfMeasured(int)},
    "file_system": {"type": str},
    "locked_memory": {"limit_bytes": (int, NULL)},
    "huge_pages": {"mode": IfMeasured(str)},
    "cgroup": {
        **keys(int, "cores permitted_cores"),
        "available_bytes": IfMeasured(int),
        "limited_by": IfMeasured(str),
    },
    "numa": {"engine_node": int, **keys((int, NULL), "drive_node gpu_node"), "online": object},
    "cuda": {
        "available": bool,
        "pci_address": IfMeasured(str),
        "free_bytes": IfMeasured(int),
        "integrated": IfMeasured(bool),
    },
}
# These need both direct I/O and io_uring.
DRIVE_FACTS = {
    "drive": {
        **keys(NUMBER, "read_p50_us reads_per_second depth bytes_per_second file_bytes"),
        "scheduler": IfMeasured(str),
    },
    "wake_up": keys(NUMBER, "idle_read_p50_us busy_read_p50_us"),
}
TIMING = {"name": str, "unit": str, "value": NUMBER, "target": object, "met": (bool, NULL)}
SELFTEST = {
    "device": str,
    "gpu": object,
    "passed": bool,
    "seconds": NUMBER,
    "warnings": list,
    "checks": [{"name": str, "detail": str, "passed": bool, "seconds": NUMBER}],
    "timings": [TIMING],
}

STEPS = [[[1, 2], [3, 4]], [[2, 7], [4, 3]], [[0, 1], [5, 3]]]


def experts(layer, ids):
    return b"".join(model.plane(layer, index, expert) for expert in ids for index in range(3))


def decoded(steps):
    return b"".join(experts(layer, ids) for step in steps for layer, ids in zip(model.LAYERS, step))


class CommandLine(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory(dir=Path.cwd())
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        model.write(self.folder / "model.gguf")
        self.write("tokens", " ".join(map(str, model.TOKENS)))
        header = {"layers": 2, "experts": model.EXPERTS, "top_k": model.TOP_K}
        self.write("trace", "\n".join(map(json.dumps, [header, *STEPS])))
        for name in ("configs", "pipelines"):
            (self.folder / name).symlink_to(RELEASE / name)

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def read(self, name):
        return (self.folder / name).read_bytes()

    def attempt(self, line):
        command = [os.environ["UNDERSTAGE"], *line.split()]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def succeed(self, line):
        result = self.attempt(line)
        self.assertEqual(result.returncode, 0, f"understage {line}\n{result.stderr}")
        return result.stdout

    def report(self, line):
        return json.loads(self.succeed(f"{line} --json"))

    def check_shape(self, value, shape, path="the report"):
        """A shape is a type, a dictionary of shapes, or a list of the shape of every item."""
        if isinstance(shape, dict):
            self.assertIsInstance(value, dict, path)
            for key, inner in shape.items():
                if not isinstance(inner, IfMeasured):
                    self.assertTrue(key in value, f"{path} has no key {key}")
                    self.check_shape(value[key], inner, f"{path}.{key}")
                elif value.get(key) is not None:
                    self.check_shape(value[key], inner.shape, f"{path}.{key}")
        elif isinstance(shape, list):
            self.assertIsInstance(value, list, path)
            self.assertTrue(value, f"{path} is empty")
            for item in value:
                self.check_shape(item, shape[0], f"{path}[]")
        else:
            self.assertIsInstance(value, shape, path)

    def has_direct_io_uring(self):
        engine = self.report("gather model.gguf --tokens tokens")["engine"]
        return engine["direct_io"] and engine["reader"] == "io_uring"

    def test_version_and_help(self):
        for flag in ("--version", "-V"):
            self.assertRegex(self.succeed(flag), r"^understage \d+\.\d+\.\d+")
        for line in ("--help", "-h", "help", "help gather", "synth help qwen"):
            self.assertIn("Usage", self.succeed(line))

    def test_exit_statuses(self):
        self.assertEqual(self.attempt("inspect model.gguf --no-such-flag").returncode, 2)
        result = self.attempt("inspect absent.gguf --json")
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertIn("absent.gguf", result.stderr)

    def test_flags_of_long_runs_are_accepted(self):
        # The parser checks what precedes --help, and then nothing is run.
        self.assertEqual(self.attempt("demo --no-such-flag --help").returncode, 2)
        self.assertEqual(self.attempt("bench --family no-such-family --help").returncode, 2)
        for line in (
            "demo --dir . --device cuda:0",
            "selftest --device cuda",
            "bench model.gguf --full --fio --device cuda:1",
            "bench --family qwen,engram,deepseek --text prose,code,unique",
            "bench --workload limit,prefill,decode,batch,mixed,cached,scale,fp8",
            "bench --baseline freetoken,mmap,pread",
            "bench --baseline none",
            "synth qwen out --size published",
            "synth deepseek out --size published",
        ):
            self.succeed(f"{line} --help")

    def test_inspect(self):
        report = self.report("inspect model.gguf --config configs/every-key.toml --device cuda")
        self.check_shape(report, INSPECT)
        self.assertEqual(report["family"], "qwen4exp")
        table = {"layer": 1, "rows": 60, "heads": 4, "width": 32, "row_bytes": 64, "bytes": 3840}
        self.assertLessEqual(table.items(), report["tables"][0].items())
        self.assertEqual([bank["layer"] for bank in report["experts"]], model.LAYERS)
        tensors = {tensor["name"]: tensor for tensor in report["external_tensors"]}
        down = tensors["blk.2.ffn_down_exps.weight"]
        stored = b"".join(model.plane(2, 2, expert) for expert in range(model.EXPERTS))
        self.assertEqual(self.read(down["file"])[down["start"] : down["end"]], stored)
        self.assertIn("qwen4exp", self.succeed("inspect model.gguf"))

    def test_gather(self):
        flags = "--chunk 3 --backend disk --pipeline staged --device host --profile profile"
        report = self.report(f"gather model.gguf --tokens tokens --out out {flags}")
        self.check_shape(report, GATHER)
        self.assertEqual(report["tokens"], len(model.TOKENS))
        self.assertEqual(report["engine"]["pipeline"], "staged")
        self.assertEqual(self.read("out"), model.as_bf16(model.values(model.TOKENS)))
        self.check_shape(json.loads(self.read("profile")), {"traceEvents": [{"ph": str}]})

    def test_gather_in_each_form(self):
        values = model.values(model.TOKENS)
        forms = {"f32": model.as_f32, "bf16": model.as_bf16, "raw": model.as_bf16}
        for dtype, encode in forms.items():
            self.succeed(f"gather model.gguf --tokens tokens --dtype {dtype} --out out")
            self.assertEqual(self.read("out"), encode(values))

        (self.folder / "list.gz").write_bytes(gzip.compress(b"[5, 99, 41]"))
        self.write("mask", "1,0,1")
        self.write("unlocked.toml", "memory.lock = false")
        flags = "--mask mask --backend pinned --config unlocked.toml --dtype f32 --out out.npy"
        self.succeed(f"gather model.gguf --tokens list.gz {flags}")
        array = self.read("out.npy")
        self.assertTrue(array.startswith(b"\x93NUMPY"))
        self.assertRegex(array, rb"'shape': \(3, ?1, ?4, ?32,? ?\)")
        self.assertTrue(array.endswith(model.as_f32(model.values([5, model.EOS, 41]))))

    def test_gather_with_the_released_files(self):
        # The Rust program serves with the other configurations, which need a GPU or locked memory.
        flags = [f"--config configs/{name}.toml" for name in ("buffered", "container", "default")]
        for name in ("inline", "fused", "staged", "every-key"):
            flags.append(f"--pipeline pipelines/{name}.toml")
        for flag in flags:
            self.succeed(f"gather model.gguf --tokens tokens --out out {flag}")
            self.assertEqual(self.read("out"), model.as_bf16(model.values(model.TOKENS)), flag)

    def test_replay(self):
        store = "--slots 2 --cache-mib 8 --policy lru --sharing layer --host-cache-mib 0"
        serving = "--config configs/default.toml --pipeline inline --device host --profile profile"
        report = self.report(f"replay model.gguf --trace trace --out out {store} {serving}")
        self.check_shape(report, REPLAY)
        self.assertEqual((report["requests"], report["misses"]), (12, 8))
        self.assertEqual(self.read("out"), decoded(STEPS))

    def test_replay_with_a_prefill(self):
        store = "--slots 2 --cache-mib 8 --policy forecast --sharing pool"
        self.succeed(f"replay model.gguf --trace trace --prefill 2 --out out {store}")
        prefill = experts(0, [1, 2, 7]) + experts(2, [3, 4])
        self.assertEqual(self.read("out"), prefill + decoded(STEPS[2:]))

    def test_synth(self):
        for dtype, encoding in {"fp8": "e4m3", "bf16": "bf16"}.items():
            self.succeed(f"synth qwen {dtype} --size 1MiB --seed 3 --sparse --dtype {dtype}")
            self.assertEqual(self.report(f"inspect {dtype}")["tables"][0]["encoding"], encoding)

        shape = "--expert-layers 3 --experts 4 --top-k 2 --hidden 512 --ffn 256"
        self.succeed(f"synth deepseek made.gguf --size 1MiB --seed 3 --sparse {shape}")
        report = self.report("inspect made.gguf")
        self.assertTrue(report["requires_direct_io"])
        banks = [(bank["experts"], bank["top_k"]) for bank in report["experts"]]
        self.assertEqual(banks, [(4, 2)] * 3)
        self.assertEqual(report["experts"][0]["planes"][0]["shape"], [256, 512])

    def test_bench(self):
        tables = "--dir . --size 4MiB --keep --family qwen"
        serving = "--config configs/default.toml --pipeline fused --device host --profile profile"
        report = self.report(f"bench {tables} --tokens 64 --rounds 1 {serving}")
        self.check_shape(report, BENCH)
        if self.has_direct_io_uring():
            sides = keys(SIDE, "freetoken pread")
            run = {"sides": sides, "speedup": keys(NUMBER, "freetoken pread")}
            family = {"limit": dict, "cached": dict, "runs": [run]}
            self.check_shape(report, {"families": [family]})
        else:
            print("Not checked here: bench's keys that need direct I/O and io_uring")

    def test_doctor(self):
        report = self.report("doctor . --out fitted.toml")
        self.check_shape(report, DOCTOR)
        self.assertEqual(self.read("fitted.toml").decode(), report["config"])
        self.succeed("inspect model.gguf --config fitted.toml")
        for check in report["checks"]:
            self.assertIn(check["status"], ("ok", "note", "warning"))
        facts = {check["name"]: check["facts"] for check in report["checks"]}
        self.check_shape(facts, FACTS)
        if self.has_direct_io_uring():
            self.check_shape(facts, {**DRIVE_FACTS, "direct_io": {"alignment": int}})
        else:
            print("Not checked here: doctor's keys that need direct I/O and io_uring")

    def test_selftest(self):
        report = self.report("selftest --quick --device host --dir .")
        self.check_shape(report, SELFTEST)
        self.assertTrue(report["passed"])


if __name__ == "__main__":
    unittest.main()
