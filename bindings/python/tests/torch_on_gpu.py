"""torch's own tensors, streams and graphs on a real GPU. tools/test-gpu runs these."""

import numpy as np
import pytest
import torch

import expert_files
import understage
from support import TOKENS, assert_bits, joined

# GPU cycles, about 5 ms. Work that is not ordered after this would overtake it.
DELAY = 10_000_000


def bits(tensor):
    return tensor.cpu().view(torch.uint16)


@pytest.fixture(params=["disk", "pinned"])
def engine(request, qwen_folder):
    with understage.open(qwen_folder, device="cuda", backend=request.param) as engine:
        yield engine


def test_torch_takes_a_result_with_no_copy(qwen, engine):
    rows = engine.gather(torch.tensor(TOKENS), dtype="bf16")
    tensor = torch.from_dlpack(rows)
    assert (tensor.device.type, tensor.data_ptr()) == ("cuda", rows.address)
    assert_bits(bits(tensor), qwen.expected(TOKENS))


def test_rows_are_written_in_the_order_of_the_current_stream(qwen, engine):
    out = torch.zeros(300, 3, 16, 160, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        out.fill_(7)
        engine.submit_gather(TOKENS, out=out[:, 1:]).result(timeout=60)
        assert_bits(bits(out[:, 1:]), qwen.expected(TOKENS))
        assert (out[:, 0] == 7).all()


@pytest.mark.parametrize("method", ["acquire", "waves"])
def test_slots_are_not_reused_before_the_stream_has_read_them(experts_file, banks, method):
    copies = []
    with (
        understage.open(experts_file, device="cuda", slots=3) as engine,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        for ids in expert_files.random_routing(40, 1)[:, 0]:
            with getattr(engine, method)(1, ids) as held:
                for lease in held if method == "waves" else [held]:
                    torch.cuda._sleep(DELAY)
                    for expert in lease.ids:
                        planes = lease.planes(expert).items()
                        copies.append(
                            (expert, {k: torch.from_dlpack(v).clone() for k, v in planes})
                        )
                    del planes
        assert len(copies) == 120
        for expert, planes in copies:
            assert np.array_equal(joined(planes, lambda each: each.cpu().numpy()), banks[1][expert])


def test_slots_and_their_ids_in_torchs_own_tensors(experts_file, banks):
    settings = {"device": "cuda", "slots": 3}
    arrays = understage.plan(experts_file, **settings).slot_arrays
    memory = [torch.zeros(array.nbytes, dtype=torch.uint8, device="cuda") for array in arrays]
    slots = torch.full((3,), -1, dtype=torch.int32, device="cuda")
    with (
        understage.open(experts_file, slot_memory=memory, **settings) as engine,
        engine.acquire(1, [9, 4, 7], slots_out=slots),
    ):
        planes = [each.view(3, -1) for each, array in zip(memory, arrays) if 1 in array.layers]
        assert np.array_equal(torch.cat(planes, dim=1)[slots].cpu(), banks[1][[9, 4, 7]])


@pytest.mark.parametrize("fill_before_launch", [False, True])
def test_a_gate_in_torchs_graph(qwen, engine, fill_before_launch):
    expected = qwen.expected(TOKENS)[:, 1]
    out = torch.zeros(2, 16, 160, dtype=torch.bfloat16, device="cuda")
    with engine.gate(2, table=1, dtype="bf16", fill_before_launch=fill_before_launch) as gate:
        assert gate.waits_on_gpu != fill_before_launch
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            gate.record(out)
            copy = out.clone()
        for at in range(0, 200, 2):
            gate.submit(TOKENS[at : at + 2], history=TOKENS[:at])
            graph.replay()
            assert_bits(bits(copy), expected[at : at + 2])
            gate.check()
