"""One memory figure, and what engines need beside it."""

import logging
import os

import gguf
import numpy as np
import pytest

import gguf_files
import understage
from engram_files import ARCHITECTURE, JOINED, Engram, small_tokenizer
from expert_files import EXPERTS
from support import TIMEOUT_SECONDS, joined


@pytest.mark.parametrize("memory", ["2MiB", "2 MiB", 2 << 20])
def test_it_chooses_padded_slots_and_says_so(experts_file, banks, caplog, memory):
    with caplog.at_level(logging.INFO, "understage"):
        engine = understage.open(experts_file, memory=memory, policy="lru")
    assert "padded slots" in caplog.text
    assert engine.info.host_bytes <= 2 << 20
    plan = understage.plan(experts_file, config={"memory": memory}, policy="lru")
    assert engine.info.slot_pools == plan.slot_pools
    assert [(pool.layers, pool.layout) for pool in plan.slot_pools] == [((1, 3), "padded")]
    engine.look_ahead(3, [2, 1])
    served = []
    for lease in engine.waves(3, range(EXPERTS), in_landing_order=True, borrow_pool=True):
        served += lease.ids
        for expert in lease.ids:
            assert np.array_equal(joined(lease.planes(expert)), banks[3][expert])
    assert sorted(served) == list(range(EXPERTS))
    with pytest.raises(understage.RequestError, match="padded slots have no arrays"):
        engine.slot_arrays(1)


def test_a_wrong_figure_is_refused(experts_file):
    with pytest.raises(understage.ConfigError, match="memory is `lots`"):
        understage.open(experts_file, memory="lots")
    with pytest.raises(understage.CapacityError, match=r"expected at least \d+ MiB"):
        understage.open(experts_file, memory=8)


def test_gate_and_up_are_one_array_on_request(experts_file, banks):
    config = {"experts": {"join_gate_up": True, "layers": [3]}}
    engine = understage.open(experts_file, memory="2MiB", config=config)
    arrays = engine.slot_arrays(3)
    assert {name: array.shape[1:] for name, array in arrays.items()} == {
        "gate_up": (512, 66),
        "down": (256, 84),
    }
    with engine.acquire(3, np.array([-1, 5])) as lease:
        assert (lease.ids, lease.slots[0]) == ((-1, 5), -1)
        in_arrays = joined(arrays, lambda array: np.asarray(array)[lease.slots[1]])
        assert np.array_equal(in_arrays, banks[3][5])
    for wrong in (-2, (1 << 32) - 1):
        with pytest.raises(understage.RequestError, match="out of range"):
            engine.acquire(3, [wrong])


def test_waiting_for_slots(experts_file):
    engine = understage.open(experts_file, slots=2)
    held = engine.acquire(1, [0, 1])
    # This thread holds the lease, so a blocking call must not wait for it.
    with pytest.raises(understage.SlotsBusyError):
        engine.acquire(1, [2], wait_for_slots=True)
    with pytest.raises(understage.SlotsBusyError):
        next(engine.waves(1, [2], wait_for_slots=True))
    with pytest.raises(understage.CapacityError) as never:
        engine.acquire(1, [2, 3, 4], wait_for_slots=True)
    assert never.type is understage.CapacityError

    ticket = engine.submit_acquire(1, [2], wait_for_slots=True)
    waves = engine.waves(1, [3], wait_for_slots=True)
    with pytest.raises(TimeoutError):
        waves.try_next(0.05)
    assert not ticket.done()
    held.release()
    assert ticket.result(TIMEOUT_SECONDS).ids == (2,)
    assert waves.try_next(TIMEOUT_SECONDS).ids == (3,)
    assert waves.try_next(0) is None


def test_roles(experts_file, qwen_folder):
    checkpoint = understage.Checkpoint(experts_file)
    role = understage.ExpertsRole(layer=3, chunk_experts=False, plane=2, expert=None)
    assert checkpoint.roles_of("blk.3.ffn_down_exps.weight") == (role,)
    assert checkpoint.roles_of("blk.3.ffn_gate_inp.weight") == ()

    checkpoint = understage.Checkpoint(qwen_folder)
    rows = [0] * len(checkpoint.tables)
    for tensor in checkpoint.external_tensors():
        (role,) = checkpoint.roles_of(tensor.name)
        assert (role.table_row, role.tensor_row) == (rows[role.table], 0)
        rows[role.table] += role.rows
    assert rows == [table.rows for table in checkpoint.tables]


def test_roles_of_tables_that_share_a_tensor(tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    model = Engram.from_tokenizer(small_tokenizer())[0].quantise(kind)
    keys, tensors = model.quantised_keys("C"), model.quantised_tensors("C", kind)
    path, *_ = gguf_files.save(tmp_path / "model.gguf", ARCHITECTURE, keys, tensors)
    first, second = (len(table) for table in model.tables.values())
    assert understage.Checkpoint(path).roles_of(JOINED) == (
        understage.RowsRole(table=0, table_row=0, tensor_row=0, rows=first),
        understage.RowsRole(table=1, table_row=0, tensor_row=first, rows=second),
    )


def test_usable_memory_is_a_share_of_the_machines():
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < understage.usable_host_bytes() < machine
