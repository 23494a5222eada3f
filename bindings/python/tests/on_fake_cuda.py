"""The CUDA paths, against tests/fake_cuda. test_cuda.py runs these."""

import ctypes
import sys
import types
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

import expert_files
import understage
from support import TOKENS, assert_bits, joined

DRIVER = ctypes.CDLL("libcuda.so")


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

    def __init__(self, shape, dtype):
        self.size = c_size_t(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        self.memory = create("cuMemAlloc_v2", self.size)
        self.streams = []
        self.__array_interface__ = np.empty(shape, dtype).__array_interface__
        self.__array_interface__["data"] = (self.memory.value, False)
        self.form = np.asarray(self)
        del self.__array_interface__

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self.form.__dlpack__()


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


def test_the_default_is_the_current_stream_of_torch(qwen, engine, stream, monkeypatch):
    current = types.SimpleNamespace(cuda_stream=stream.handle.value)
    cuda = types.SimpleNamespace(is_initialized=lambda: True, current_stream={0: current}.get)
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    out = engine.gather(TOKENS, out=Tensor((300, 2, 16, 160), np.uint16))
    assert out.streams == [stream.handle.value]
    assert_bits(stream.read(out), qwen.expected(TOKENS))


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
    with pytest.raises(understage.StoppedError):
        gate.check()
