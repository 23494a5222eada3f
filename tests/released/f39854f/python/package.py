"""The Python package of release f39854f.

`Host` needs NumPy. `Cuda` needs a driver too, such as the fake one. `Torch` needs torch and
transformers. Name the classes to run as arguments. Files are written under the current folder.
"""

# It uses unittest, because a later pytest could demand an edit.
# ruff: noqa: PT009, PT027

import ctypes
import dataclasses
import inspect
import pickle
import tempfile
import unittest
from pathlib import Path

import model
import numpy as np

import understage

RELEASE = Path(__file__).resolve().parent.parent
TOKENS = model.TOKENS

RECORDS = {
    "Table": "layer rows heads width encoding vocab_size history",
    "Plane": "name tensor encoding shape nbytes",
    "ExpertBank": "layer experts top_k expert_bytes planes",
    "ExternalTensor": "name path offset nbytes",
    "MemoryPlan": "host device device_name slot_bytes usable_host_bytes refusal",
    "EngineInfo": "pipeline device backend reader direct_io decoder numa_node host_bytes "
    "device_bytes cache_bytes warnings",
    "Stats": "reads bytes_read rows_from_cache expert_requests expert_misses expert_staging_hits "
    "experts_read keep_alive_reads",
    "Durations": "count mean p50 p99",
    "StageProfile": "actor wait service",
}
BASES = {
    "Error": [Exception],
    "CheckpointError": [understage.Error],
    "InvalidRowError": [understage.CheckpointError],
    "UnsupportedError": [understage.CheckpointError],
    "ConfigError": [understage.Error, ValueError],
    "RequestError": [understage.Error, ValueError],
    "BusyError": [understage.Error],
    "CancelledError": [understage.Error],
    "CapacityError": [understage.Error],
    "ReadError": [understage.Error, OSError],
    "DirectIoError": [understage.ReadError],
    "DeviceError": [understage.Error],
    "StoppedError": [understage.Error],
}
OTHERS = "Array Checkpoint Engine Gate Lease Ticket Waves __version__ open plan"


def expected(tokens):
    """[token, table, head, value]"""
    return np.array(model.values(tokens), np.float32).reshape(-1, 1, model.HEADS, model.WIDTH)


def expected_rows(ids):
    return np.array([model.row(row_id) for row_id in ids], np.float32)


def host_bytes(array):
    return np.from_dlpack(array.as_bytes()).tobytes()


class WithModel(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory(dir=Path.cwd())
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name, "model.gguf")
        model.write(self.path)

    def open(self, **settings):
        engine = understage.open(self.path, **settings)
        self.addCleanup(engine.close)
        return engine

    def check_array(self, array, wanted):
        array = np.asarray(array)
        self.assertEqual((array.shape, array.dtype), (wanted.shape, wanted.dtype))
        np.testing.assert_array_equal(array, wanted)

    def check_lease(self, lease, layer, chunks=False, read=host_bytes):
        self.assertIsInstance(lease, understage.Lease)
        self.assertEqual(len(lease.slots), len(lease.ids))
        for expert in lease.ids:
            planes = lease.planes(expert=expert)
            self.assertEqual(list(planes), model.PLANES)
            for index, plane in enumerate(planes.values()):
                self.assertEqual(read(plane), model.plane(layer, index, expert, chunks))


class Host(WithModel):
    def test_names(self):
        for name in [*RECORDS, *BASES, *OTHERS.split()]:
            self.assertIn(name, understage.__all__)
            self.assertTrue(hasattr(understage, name), name)
        self.assertRegex(understage.__version__, r"^\d+\.\d+\.\d+")
        self.assertIs(understage.Ticket[understage.Lease].__origin__, understage.Ticket)
        self.assertTrue(Path(understage.__file__).with_name("py.typed").exists())

    def test_records_keep_their_fields_in_place(self):
        for name, fields in RECORDS.items():
            found = [field.name for field in dataclasses.fields(getattr(understage, name))]
            self.assertEqual(found[: len(fields.split())], fields.split())

    def test_exceptions_keep_their_bases(self):
        for name, bases in BASES.items():
            error = pickle.loads(pickle.dumps(getattr(understage, name)("why")))
            self.assertEqual((type(error).__name__, str(error)), (name, "why"))
            for base in bases:
                self.assertIsInstance(error, base)

    def test_checkpoint(self):
        checkpoint = understage.Checkpoint(path=self.path)
        self.assertEqual((checkpoint.family, checkpoint.notes), ("qwen4exp", ()))
        [table] = checkpoint.tables
        self.assertIsInstance(table, understage.Table)
        self.assertEqual(dataclasses.astuple(table)[:7], (1, 60, 4, 32, "bf16", 100, 2))
        with self.assertRaises(dataclasses.FrozenInstanceError):
            table.rows = 1

        bank = checkpoint.expert_banks[1]
        self.assertIsInstance(bank, understage.ExpertBank)
        self.assertEqual(dataclasses.astuple(bank)[:4], (2, 8, 2, 3072))
        up = ("up", "blk.2.ffn_up_exps.weight", "F32", (16, 16), 1024)
        self.assertEqual(dataclasses.astuple(bank.planes[1])[:5], up)
        self.assertEqual([(each.layer, each.experts) for each in checkpoint.chunk_banks], [(0, 4)])

        tensors = checkpoint.external_tensors()
        self.assertEqual(len(tensors), 10)
        first = tensors[0]
        self.assertEqual((first.name, first.path), ("per_layer_token_embd.weight", self.path))
        stored = self.path.read_bytes()[first.offset :][: first.nbytes]
        self.assertEqual(stored, model.as_bf16(expected_rows(range(model.ROWS)).ravel()))

        ids = checkpoint.row_ids(tokens=[41, 7], history=[5, 99], mask=[1, 0, 1, 1], table=0)
        self.assertEqual(np.from_dlpack(ids).tolist(), model.row_ids([5, model.EOS, 41, 7])[2:])

    def test_plan(self):
        settings = {"device": "host", "backend": "disk", "pipeline": "inline", "policy": "lru"}
        plan = understage.plan(checkpoint=self.path, slots=2, cache_mib=8, config=None, **settings)
        self.assertIsInstance(plan, understage.MemoryPlan)
        self.assertEqual((plan.device_name, plan.device, plan.refusal), ("host", {}, None))
        self.assertGreaterEqual(plan.slot_bytes, 2 * 2 * 3 * model.PLANE_BYTES)
        self.assertGreater(sum(plan.host.values()), plan.slot_bytes)
        self.assertIsInstance(plan.usable_host_bytes, (int, type(None)))

        plan = understage.plan(self.path, config=RELEASE / "configs/deepseek-cuda.toml")
        self.assertEqual(plan.device_name, "cuda:0")
        self.assertGreater(sum(plan.device.values()), 0)
        tight = {"memory": {"host_budget": "1 KiB"}}
        self.assertIsInstance(understage.plan(self.path, config=tight).refusal, str)

    def test_open(self):
        seen = []
        config = {"memory": {"lock": False}, "io": {"reader": "pread", "direct": "off"}}
        with understage.open(
            checkpoint=understage.Checkpoint(str(self.path)),
            progress=lambda done, total: seen.append((done, total)),
            config={**config, "rows": {"decoder": "scalar"}},
            device="cpu",
            backend="pinned",
            pipeline=RELEASE / "pipelines/every-key.toml",
        ) as engine:
            self.assertIsInstance(engine, understage.Engine)
            self.assertEqual(seen[-1], (3840, 3840))
            modes = ("every-key", "host", "pinned", "pread", False, "scalar")
            self.assertEqual(dataclasses.astuple(engine.info)[:6], modes)
            self.assertEqual((engine.info.device_bytes, engine.info.cache_bytes), (0, 0))
            self.assertIsInstance(engine.info.warnings, tuple)
            self.assertEqual(engine.checkpoint.family, "qwen4exp")
            self.check_array(engine.gather(TOKENS), expected(TOKENS))
        with self.assertRaises(understage.StoppedError):
            engine.gather(TOKENS)

    def test_array(self):
        rows = self.open().gather(TOKENS)
        self.assertIsInstance(rows, understage.Array)
        wanted = expected(TOKENS)
        self.assertEqual((rows.shape, rows.nbytes), (wanted.shape, wanted.nbytes))
        self.assertEqual((rows.dtype, rows.device), ("float32", "host"))
        self.assertEqual(ctypes.string_at(rows.address, rows.nbytes), wanted.tobytes())
        self.check_array(np.from_dlpack(rows), wanted)
        self.check_array(rows.__array__(dtype=np.float64, copy=True), wanted.astype(np.float64))
        self.assertEqual(rows.__dlpack_device__(), (1, 0))
        capsule = rows.__dlpack__(stream=None, max_version=(1, 0), dl_device=(1, 0), copy=False)
        self.assertIn("dltensor", repr(capsule))

    def test_gather(self):
        engine = self.open(config=str(RELEASE / "configs/default.toml"))
        for dtype in ("bf16", "raw"):
            rows = engine.gather(np.array(TOKENS), dtype=dtype)
            self.assertEqual(host_bytes(rows), model.as_bf16(model.values(TOKENS)))
        batch = np.concatenate([expected([5, 6]), expected([7, 8])])
        self.check_array(engine.gather([[5, 6], [7, 8]]), batch)

        request = {"history": [5, 99], "mask": [1, 0, 1, 1], "tables": [0], "heads": [3, 0]}
        wanted = expected([5, model.EOS, 41, 7])[2:, :, [3, 0]]
        self.assertIsNone(engine.hint_gather(tokens=[41, 7], **request))
        request.update(tokens=[41, 7], dtype="f32", stream=None)
        out = np.zeros(wanted.shape, np.float32)
        self.assertIs(engine.gather(out=out, priority="decode", **request), out)
        self.check_array(out, wanted)

        ticket = engine.submit_gather(out=None, priority="prefill", **request)
        self.assertIsInstance(ticket, understage.Ticket)
        self.check_array(ticket.result(timeout=None), wanted)
        self.assertTrue(ticket.done())
        self.assertIsNone(ticket.cancel())

    def test_rows(self):
        engine = self.open()
        wanted = expected_rows([59, 0, 59])
        self.assertIsNone(engine.hint_rows(ids=[59], table=0))
        request = {"ids": [59, 0, 59], "table": 0, "dtype": "f32", "stream": None}
        self.check_array(engine.rows(out=None, priority="decode", **request), wanted)
        out = np.zeros_like(wanted)
        self.assertIs(engine.submit_rows(out=out, priority="prefill", **request).result(), out)
        self.check_array(out, wanted)

    def test_experts(self):
        engine = self.open(slots=3, cache_mib=8, policy="forecast")
        options = {"stream": None, "priority": "decode", "chunk_experts": False}
        slots = np.full(3, -1, np.int32)
        with engine.acquire(layer=2, ids=[7, 1, 7], slots_out=slots, **options) as lease:
            self.assertEqual((lease.ids, lease.slots), ((7, 1, 7), tuple(slots)))
            self.check_lease(lease, 2)
            down = np.from_dlpack(engine.slot_arrays(layer=2, chunk_experts=False)["down"])
            self.assertEqual(down.shape, (3, model.SIDE, model.SIDE))
            self.assertEqual(down[lease.slots[1]].tobytes(), model.plane(2, 2, 1))
        stats = engine.stats()
        self.assertIsInstance(stats, understage.Stats)
        counts = (stats.expert_requests, stats.expert_misses, stats.experts_read)
        self.assertEqual(counts, (2, 2, 2))
        stages = {stage.actor: stage for stage in engine.profile()}
        self.assertIsInstance(stages["reader"].wait, understage.Durations)
        self.assertGreater(stages["reader"].service.count, 0)

        with engine.waves(layer=2, ids=range(8), **options) as waves:
            self.assertIsInstance(waves, understage.Waves)
            self.assertEqual(waves.resident, (1, 7))
            served = []
            for lease in waves:
                self.check_lease(lease, 2)
                served += lease.ids
        self.assertEqual(served, [1, 7, 0, 2, 3, 4, 5, 6])
        waves = engine.waves(0, [1, 2])
        self.check_lease(next(waves), 0)
        self.assertIsNone(waves.close())

        self.assertIsNone(engine.hint_experts(layer=0, ids=[3], chunk_experts=True))
        options["chunk_experts"] = True
        lease = engine.submit_acquire(layer=0, ids=[3], **options).result()
        self.check_lease(lease, 0, chunks=True)
        self.assertIsNone(lease.release())

    def test_failures(self):
        with self.assertRaises(understage.ReadError):
            understage.Checkpoint(self.path.with_name("absent.gguf"))
        with self.assertRaises(understage.ConfigError):
            understage.open(self.path, backend="no-such-backend")
        with self.assertRaises(understage.CapacityError):
            understage.open(self.path, config={"memory": {"host_budget": "1 KiB"}})
        with self.assertRaises(understage.DeviceError):
            understage.open(self.path, device="cuda:999")

        engine = self.open(slots=2, pipeline=RELEASE / "pipelines/every-key.toml")
        with self.assertRaises(understage.RequestError):
            engine.gather([model.VOCABULARY])
        with self.assertRaises(understage.CapacityError):
            engine.acquire(0, [1, 2, 3])
        # That pipeline allows 32 leases.
        leases = [engine.acquire(0, [1]) for _ in range(32)]
        with self.assertRaises(understage.BusyError):
            engine.submit_acquire(0, [1])
        leases.clear()

        self.assertIsNone(engine.verify())
        self.assertIsNone(engine.checkpoint.verify())
        self.path.write_bytes(b"not a checkpoint")
        for call in (engine.verify, engine.checkpoint.verify, lambda: understage.open(self.path)):
            with self.assertRaises(understage.CheckpointError):
                call()


class Cuda(WithModel):
    """Everything runs in the primary context, on the default stream, whose handle is 0."""

    def setUp(self):
        super().setUp()
        self.driver = ctypes.CDLL("libcuda.so")
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name, *arguments):
        self.assertEqual(getattr(self.driver, name)(*arguments), 0, name)

    def download(self, array):
        self.assertEqual((array.device, array.__dlpack_device__()), ("cuda:0", (2, 0)))
        copy = ctypes.create_string_buffer(array.nbytes)
        self.call("cuCtxSynchronize")
        source = ctypes.c_uint64(array.address)
        self.call("cuMemcpyDtoH_v2", copy, source, ctypes.c_size_t(array.nbytes))
        return copy.raw

    def test_rows_and_experts(self):
        engine = self.open(config=RELEASE / "configs/every-key.toml")
        out = engine.gather(TOKENS[::-1])
        self.assertEqual(self.download(out), expected(TOKENS[::-1]).tobytes())
        self.assertIs(engine.gather(TOKENS, out=out, stream=0), out)
        self.assertEqual(self.download(out), expected(TOKENS).tobytes())
        with engine.acquire(2, [6, 4], stream=0) as lease:
            self.check_lease(lease, 2, read=self.download)

    def test_gate(self):
        engine = self.open(device="cuda")
        wanted = expected([5, model.EOS, 41])[2:, :, [3, 0]].tobytes()
        options = {"max_tokens": 2, "table": 0, "dtype": "f32", "heads": [3, 0], "timeout": 3600.0}
        for fill in (False, True):
            with engine.gate(fill_before_launch=fill, **options) as gate:
                self.assertIsInstance(gate, understage.Gate)
                self.assertEqual(gate.waits_on_gpu, not fill)
                for late in (False, True):
                    out = engine.gather([0], heads=[1, 2])
                    ctypes.c_int32.from_address(gate.late_tokens.address).value = 41
                    tokens = [0] if late else [41]
                    gate.submit(tokens=tokens, history=[5, 9], mask=[1, 0, 1], late=late, stream=0)
                    gate.record(out=out, stream=0)
                    self.assertEqual(self.download(out), wanted)
                    self.assertIsNone(gate.check())
        gate = engine.gate(1)
        gate.close()
        with self.assertRaises(understage.StoppedError):
            gate.check()


class Torch(unittest.TestCase):
    def check_signature(self, function, positional, keywords="", takes_any=False):
        """Calls of the released forms must still bind, by position and by name."""
        signature = inspect.signature(function)
        names = positional.split()
        self.assertEqual(list(signature.parameters)[: len(names)], names)
        for name in keywords.split():
            self.assertIsNone(signature.parameters[name].default, name)
        signature.bind(*names)
        signature.bind(**dict.fromkeys(names + keywords.split()))
        if takes_any:
            signature.bind(*names, dtype=None)

    def test_distributed(self):
        self.check_signature(understage.distributed.share, "count", "group")
        self.check_signature(understage.distributed.share, "count group")
        self.check_signature(understage.distributed.gather, "engine tokens", "group", True)

    def test_transformers(self):
        keywords = "slots cache_mib policy device engine_config group"
        self.check_signature(understage.transformers.load, "name_or_path", keywords, True)
        self.check_signature(understage.transformers.engine_of, "model")


if __name__ == "__main__":
    unittest.main()
