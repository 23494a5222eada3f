"""The CUDA paths, against tests/fake_cuda. test_cuda.py runs these."""

import contextlib
import ctypes
import logging
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

import expert_files
import understage
from support import TOKENS, assert_bits, joined, run_in_fork, wait_until

DRIVER = ctypes.CDLL("libcuda.so")
# The handles of the two default streams.
LEGACY = 1
PER_THREAD = 2


def call(name, *arguments):
    assert getattr(DRIVER, name)(*arguments) == 0, name


def create(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


class Stream:
    def __init__(self):
        self.handle = create("cuStreamCreate", 1)

    def __cuda_stream__(self):
        return 0, self.handle.value

    def copy(self, tensor, address):
        call("cuMemcpyDtoDAsync_v2", tensor.memory, c_uint64(address), tensor.size, self.handle)

    def read(self, tensor):
        call("cuStreamSynchronize", self.handle)
        return download(tensor.memory.value, tensor.form.shape, tensor.form.dtype)


class Tensor:
    """Another library's device memory. NumPy writes its DLPack header, and never reads the data."""

    def __init__(self, shape, dtype, ordinal=0):
        self.ordinal = ordinal
        self.size = c_size_t(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        self.memory = create("cuMemAlloc_v2", self.size)
        self.streams = []
        self.__array_interface__ = np.empty(shape, dtype).__array_interface__
        self.__array_interface__["data"] = (self.memory.value, False)
        self.form = np.asarray(self)
        del self.__array_interface__

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self.form.__dlpack__()


class TorchCuda:
    """What the package uses of `torch.cuda`."""

    def __init__(self):
        self.current = 0
        self.streams = {0: 0, 1: 0}

    def is_initialized(self):
        return True

    def current_stream(self, ordinal):
        return types.SimpleNamespace(cuda_stream=self.streams[ordinal])

    @contextlib.contextmanager
    def device(self, ordinal):
        previous = self.current
        self.current = ordinal
        yield
        self.current = previous


class TorchTensor(Tensor):
    """It refuses what torch's `Tensor.__dlpack__` refuses."""

    requires_grad = False

    def __dlpack__(self, *, stream=-1, max_version=None):
        if self.requires_grad:
            raise BufferError("it needs a gradient")
        if self.ordinal != sys.modules["torch.cuda"].current:
            raise BufferError("it is not on the current device")
        if stream == PER_THREAD:
            raise BufferError("the per-thread default stream is not supported")
        assert stream != 0
        return super().__dlpack__(stream)


@contextlib.contextmanager
def context_of(ordinal):
    call("cuCtxPushCurrent_v2", create("cuDevicePrimaryCtxRetain", ordinal))
    yield
    create("cuCtxPopCurrent_v2")


def download(address, shape, dtype):
    host = np.empty(shape, dtype)
    call("cuMemcpyDtoH_v2", c_void_p(host.ctypes.data), c_uint64(address), c_size_t(host.nbytes))
    return host


def read(array, dtype=np.uint8):
    assert (array.device, array.__dlpack_device__()) == ("cuda:0", (2, 0))
    return download(array.address, array.shape, dtype)


@pytest.fixture(scope="module")
def stream():
    call("cuInit", 0)
    call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", 0))
    return Stream()


@pytest.fixture
def torch(monkeypatch):
    torch = types.SimpleNamespace(Tensor=TorchTensor, cuda=TorchCuda())
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "torch.cuda", torch.cuda)
    return torch


@pytest.fixture
def engine(qwen_folder, stream):
    with understage.open(qwen_folder, device="cuda") as engine:
        yield engine


def test_results_are_on_the_gpu_unless_out_is_not(qwen, engine):
    rows = engine.gather(TOKENS, dtype="bf16")
    expected = qwen.expected(TOKENS)
    assert_bits(read(rows, np.uint16), expected)
    with pytest.raises(BufferError, match="cuda:0"):
        np.asarray(rows)
    assert_bits(engine.gather(TOKENS, out=np.empty_like(expected)), expected)


def test_our_array_as_out_in_the_default_stream(qwen, engine):
    rows = engine.gather(TOKENS[::-1], dtype="bf16")
    engine.gather(TOKENS, out=rows)
    call("cuCtxSynchronize")
    assert_bits(read(rows, np.uint16), qwen.expected(TOKENS))


def test_out_is_written_in_the_order_of_a_stream(qwen, engine, stream):
    out = Tensor((5, 2, 16, 160), np.uint16)
    copies = []
    for at in range(0, 100, 5):
        step = {"history": TOKENS[:at], "out": out, "stream": stream}
        assert engine.submit_gather(TOKENS[at : at + 5], **step).result() is out
        copies.append(Tensor(out.form.shape, np.uint16))
        stream.copy(copies[-1], out.memory.value)
    assert_bits(np.concatenate([stream.read(each) for each in copies]), qwen.expected(TOKENS[:100]))
    assert set(out.streams) == {stream.handle.value}


def test_a_ticket_on_a_stream_lets_go_of_its_destination(engine, stream):
    out = Tensor((5, 2, 16, 160), np.uint16)
    references = sys.getrefcount(out)
    engine.submit_gather(TOKENS[:5], out=out, stream=stream).result()
    stream.read(out)
    assert sys.getrefcount(out) == references


def test_the_default_is_the_current_stream_of_torch(qwen, engine, stream, torch):
    torch.cuda.streams[0] = stream.handle.value
    out = engine.gather(TOKENS, out=TorchTensor((300, 2, 16, 160), np.uint16))
    assert out.streams == [stream.handle.value]
    assert_bits(stream.read(out), qwen.expected(TOKENS))


def test_a_torch_tensor_on_a_gpu_that_is_not_the_current_one(qwen, qwen_folder, stream, torch):
    with understage.open(qwen_folder, device="cuda:1") as engine:
        with context_of(1):
            out = TorchTensor((300, 2, 16, 160), np.uint16, ordinal=1)
        engine.gather(TOKENS, out=out)
        assert torch.cuda.current == 0
        with context_of(1):
            call("cuCtxSynchronize")
            assert_bits(
                download(out.memory.value, out.form.shape, np.uint16), qwen.expected(TOKENS)
            )

        out.requires_grad = True
        with pytest.raises(BufferError, match="gradient"):
            engine.gather(TOKENS, out=out)
        assert torch.cuda.current == 0


@pytest.mark.parametrize(
    ("kind", "current", "made_to_wait"),
    [(TorchTensor, 0, LEGACY), (TorchTensor, PER_THREAD, -1), (Tensor, 0, PER_THREAD)],
)
def test_the_per_thread_default_stream(qwen, engine, torch, kind, current, made_to_wait):
    torch.cuda.streams[0] = current
    out = engine.gather(TOKENS, out=kind((300, 2, 16, 160), np.uint16), stream=PER_THREAD)
    assert out.streams == [made_to_wait]
    call("cuStreamSynchronize", c_void_p(PER_THREAD))
    assert_bits(download(out.memory.value, out.form.shape, np.uint16), qwen.expected(TOKENS))


def test_a_forked_child_never_calls_the_driver(qwen_folder, experts_file, stream):
    engine = understage.open(qwen_folder, device="cuda")
    experts = understage.open(experts_file, device="cuda", slots=4)
    gate = engine.gate(1)
    out = Tensor((1, 16, 160), np.float32)
    held = types.SimpleNamespace(engine=engine, gate=gate, late_tokens=gate.late_tokens)
    held.rows = engine.gather(TOKENS)
    held.ticket = engine.submit_gather(TOKENS)
    held.lease = experts.acquire(1, [2], stream=stream)
    held.waves = experts.waves(1, [3, 4], stream=stream)
    held.views = experts.slot_arrays(1)
    del engine, experts, gate

    def check():
        calls = [held.gate.check, lambda: held.gate.submit([1]), lambda: held.gate.record(out)]
        for each in [*calls, lambda: held.gate.late_tokens]:
            with pytest.raises(understage.StoppedError, match="forked"):
                each()
        held.lease.release()
        held.gate.close()
        vars(held).clear()

    run_in_fork(check)


def test_views_outlive_a_closed_engine(experts_file, banks, stream):
    with understage.open(experts_file, device="cuda", slots=3) as engine:
        arrays = engine.slot_arrays(3)
        with engine.acquire(3, [4], stream=stream) as lease:
            [slot] = lease.slots
    assert np.array_equal(joined(arrays, lambda array: read(array)[slot]), banks[3][4])


def test_a_gate_refuses_a_long_step_unread(engine):
    with engine.gate(4) as gate, pytest.raises(understage.RequestError, match="at most 4"):
        gate.submit(range(10**12))


@pytest.mark.parametrize("method", ["acquire", "waves"])
def test_slots_are_not_reused_before_the_stream_has_read_them(experts_file, banks, stream, method):
    engine = understage.open(experts_file, device="cuda", slots=3)
    copies = []
    for ids in expert_files.random_routing(40, 1)[:, 0]:
        with getattr(engine, method)(1, ids, stream=stream) as held:
            for lease in held if method == "waves" else [held]:
                for expert in lease.ids:
                    down = lease.planes(expert)["down"]
                    copies.append((expert, Tensor(down.nbytes, np.uint8)))
                    stream.copy(copies[-1][1], down.address)
                # With `waves`, one view outlives its lease, and is the last to release its slot.
                if method == "waves":
                    lease.release()
                del down
    assert len(copies) == 120
    for expert, copy in copies:
        assert np.array_equal(stream.read(copy), banks[1][expert][-copy.size.value :])


def test_slot_ids_on_the_gpu(experts_file, banks, stream):
    engine = understage.open(experts_file, device="cuda", slots=3)
    out = Tensor(3, np.int32)
    with engine.acquire(3, [9, 4, 7], slots_out=out, stream=stream) as lease:
        assert tuple(stream.read(out)) == lease.slots
        planes = joined(engine.slot_arrays(3), lambda array: read(array)[lease.slots[1]])
        assert np.array_equal(planes, banks[3][4])
    with pytest.raises(understage.RequestError, match="no expert 11"):
        engine.acquire(3, [11, 4, 7], slots_out=out, stream=stream)
    assert not stream.read(out).any()


@pytest.mark.parametrize("fill_before_launch", [False, True])
def test_gate_in_a_graph(qwen, engine, stream, fill_before_launch):
    out = Tensor((2, 2, 160), np.uint16)
    expected = qwen.expected(TOKENS)[:, 1, [3, 12]]
    options = {"table": 1, "heads": [3, 12], "dtype": "bf16", "timeout": 60}
    with engine.gate(4, fill_before_launch=fill_before_launch, **options) as gate:
        assert gate.waits_on_gpu != fill_before_launch
        graph = c_void_p()
        call("cuStreamBeginCapture_v2", stream.handle, 0)
        gate.record(out, stream=stream)
        call("cuStreamEndCapture", stream.handle, byref(graph))
        executable = create("cuGraphInstantiateWithFlags", graph, c_uint64(0))

        def replay():
            call("cuGraphLaunch", executable, stream.handle)
            return stream.read(out)

        for at in range(0, 20, 2):
            tokens, late = TOKENS[at : at + 2], at % 4 == 2
            if late:
                ctypes.memmove(gate.late_tokens.address, tokens.astype(np.int32).tobytes(), 8)
            gate.submit([0, 0] if late else tokens, history=TOKENS[:at], late=late, stream=stream)
            assert_bits(replay(), expected[at : at + 2])
            gate.check()

        gate.submit(TOKENS[:3], stream=stream)
        replay()
        with pytest.raises(understage.RequestError, match="more tokens than the graph"):
            gate.check()
        with pytest.raises(understage.RequestError, match="holds float32, expected bfloat16"):
            gate.record(Tensor((2, 2, 160), np.float32), stream=stream)
        gate.submit(TOKENS[:3], stream=stream)
        replay()
        with pytest.raises(understage.RequestError, match="more tokens than the graph"):
            gate.close()
    with pytest.raises(understage.StoppedError):
        gate.check()


def test_closing_reports_a_leak_though_a_lease_lives(experts_file, stream, caplog):
    engine = understage.open(experts_file, device="cuda", slots=3)
    kept = engine.acquire(1, [5], stream=stream)
    released = engine.acquire(1, [6], stream=stream)
    word = create("cuMemHostAlloc", c_size_t(8), 0)
    flag = c_uint64.from_address(word.value)
    flag.value = 0
    mapped = create("cuMemHostGetDevicePointer_v2", word, 0)
    call("cuStreamWaitValue64_v2", stream.handle, mapped, c_uint64(1), 0)
    released.release()
    # The engine has the release by the time that it answers this.
    engine.acquire(1, [], stream=Stream()).release()
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(engine.close)
        try:
            # The stream is held until the engine has given up on it.
            wait_until(lambda: "leaked" in caplog.text or closing.done())
        finally:
            flag.value = 1
    leak = closing.exception()
    assert isinstance(leak, understage.DeviceError)
    assert ("understage", logging.ERROR, str(leak)) in caplog.record_tuples
    assert kept.planes(5)
