"""What an engine with its own formats and memory needs: raw checkpoints, slot memory, decoding."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import gguf_files
import understage
from support import assert_bits, joined
from understage import Extent, RawBank, RawPlane, RawTable


def test_a_raw_checkpoint(tmp_path):
    data = np.random.default_rng(0).integers(0, 0x7F, 1 << 16, np.uint8)
    data.tofile(path := tmp_path / "model.bin")
    table = RawTable(3, 32, [Extent(path, 100, 10), Extent(str(path), 1000, 10)], "e4m3", scale=2)
    bank = RawBank(1, [RawPlane("all", 4000, [Extent(path, 5000, 6)])], top_k=2)
    checkpoint = understage.Checkpoint.raw(tables=[table], banks=[bank])
    engine = understage.open(checkpoint, slots=2)
    expected = data[1032:1064].view(ml_dtypes.float8_e4m3fn).astype(np.float32) * 2
    assert_bits(engine.rows([11]), expected.view(np.uint32)[None])
    with engine.acquire(1, [4]) as lease:
        assert_bits(joined(lease.planes(4)), data[21000:25000])
    with pytest.raises(understage.CheckpointError, match="truncated"):
        understage.Checkpoint.raw(tables=[RawTable(0, 32, [Extent(path, 0, 1 << 16)])])


def test_slot_of(experts_file):
    with understage.open(experts_file, slots=3).acquire(1, [5, -1, 2]) as lease:
        slots = [lease.slot_of(expert) for expert in (5, 2, 4, -1, 1 << 40)]
        assert slots == [lease.slots[0], lease.slots[2], None, None, None]
    assert lease.slot_of(5) is None


def test_resident(experts_file):
    engine = understage.open(experts_file, slots=2, policy="lru")
    assert engine.resident(1) == ()
    for ids in ([5], [2]):
        engine.acquire(1, ids).release()
    assert (engine.resident(1), engine.resident(1, [5, 9, 5, -1]), engine.resident(3)) == (
        (2, 5),
        (5,),
        (),
    )
    # Asking for 5 was no use of it.
    engine.acquire(1, [7]).release()
    assert engine.resident(1) == (2, 7)
    assert engine.stats().expert_requests == 3
    with pytest.raises(understage.RequestError, match="layer 2 has no routed experts"):
        engine.resident(2)


def test_gemmas_table_from_a_gguf_of_its_own(tmp_path):
    stored = gguf_files.random_rows(kind := gguf_files.Type.Q6_K, 9, 512)
    [table] = gguf_files.save(
        tmp_path / "table.gguf", "gemma4", {}, {"per_layer_token_embd.weight": (stored, kind)}
    )
    names = ["blk.0.ffn_up_exps.weight", "blk.0.ffn_down_exps.weight", "blk.0.ffn_down_exps.scale"]
    [model] = gguf_files.save(
        tmp_path / "model.gguf", "gemma4", {}, dict.fromkeys(names, np.ones((2, 4, 4), np.float32))
    )
    checkpoint = understage.Checkpoint(model, table=table)
    assert checkpoint.companion_tensors == (names[2],)
    assert_bits(
        understage.open(checkpoint).rows([8, 0]), gguf_files.dequantise(stored, kind)[[8, 0]]
    )


def test_slots_in_the_applications_memory(experts_file, banks):
    wanted = understage.plan(experts_file, slots=2).slot_arrays
    memory = [np.zeros((each.slots, each.nbytes // each.slots), np.uint8) for each in wanted]
    engine = understage.open(experts_file, slots=2, slot_memory=memory)
    lease = engine.acquire(3, [7])
    own = {each.name: array for each, array in zip(wanted, memory) if each.layers == (3,)}
    assert own.keys() == engine.slot_arrays(3).keys()
    assert_bits(np.hstack([array[lease.slot_of(7)] for array in own.values()]), banks[3][7])

    first = weakref.ref(memory[0])
    del memory, own
    engine.close()
    gc.collect()
    assert first() is not None, "the lease keeps the slots"
    lease.release()
    assert first() is None


def test_unfit_slot_memory_is_refused(experts_file):
    memory = [
        np.zeros(each.nbytes, np.uint8)
        for each in understage.plan(experts_file, slots=2).slot_arrays
    ]
    for first, message in [
        (memory[0][1:], "expected at least"),
        (memory[1], "overlaps"),
        (memory[0][::2], "gaps"),
    ]:
        with pytest.raises(understage.Error, match=message):
            understage.open(experts_file, slots=2, slot_memory=[first, *memory[1:]])


@pytest.mark.parametrize("threads", [1, 3])
def test_decode_matrix(threads):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 0x7F, (500, 512), np.uint8)
    scales = rng.random((4, 4), np.float32)
    values = (
        codes.view(ml_dtypes.float8_e4m3fn) * np.kron(scales, np.ones((128, 128), np.float32))[:500]
    )
    form = {
        "code_encoding": "e4m3",
        "scale_encoding": "f32",
        "block": (128, 128),
        "threads": threads,
    }
    out = np.empty(codes.shape, ml_dtypes.bfloat16)
    understage.decode_matrix(codes, scales, out=out, **form)
    assert_bits(out, values.astype(ml_dtypes.bfloat16).view(np.uint16))
    for arguments, message in [
        ((codes, scales[1:]), "48 bytes, expected"),
        ((codes.T, scales), "transposed"),
        ((out.view(np.uint8), scales), "overlaps"),
    ]:
        with pytest.raises(understage.RequestError, match=message):
            understage.decode_matrix(*arguments, out=out, **form)
