"""Leased planes equal what the gguf package reads."""

import gc

import numpy as np
import pytest

import expert_files
import understage
from expert_files import EXPERTS
from support import joined


@pytest.fixture
def engine(experts_file):
    with understage.open(experts_file, slots=4) as engine:
        yield engine


def test_planes_and_slot_arrays_through_evictions(engine, banks):
    arrays = {layer: engine.slot_arrays(layer) for layer in banks}
    assert {name: array.shape for name, array in arrays[1].items()} == {
        "gate": (4, 256, 66),
        "up": (4, 256, 66),
        "down": (4, 256, 84),
    }
    for step in expert_files.random_routing(20, len(banks)):
        for layer, ids in zip(banks, step):
            with engine.acquire(layer, ids) as lease:
                assert lease.ids == tuple(ids)
                for expert, slot in zip(lease.ids, lease.slots):
                    in_arrays = joined(arrays[layer], lambda array, s=slot: np.asarray(array)[s])
                    assert np.array_equal(in_arrays, banks[layer][expert])
                    assert np.array_equal(joined(lease.planes(expert)), banks[layer][expert])
    assert 8 < engine.stats().expert_misses < engine.stats().expert_requests == 120


def test_a_lease_holds_its_slots_until_it_is_released_or_dropped(engine):
    first = engine.acquire(1, [0, 1])
    second = engine.submit_acquire(1, [2, 3]).result()
    with pytest.raises(understage.CapacityError):
        engine.acquire(1, [4])
    with pytest.raises(understage.RequestError, match="does not hold expert 2"):
        first.planes(2)
    first.release()
    first.release()
    with pytest.raises(understage.RequestError, match="released"):
        first.planes(0)
    del second
    assert sorted(engine.acquire(1, [4, 5, 6, 7]).slots) == [0, 1, 2, 3]


@pytest.mark.parametrize("how", ["dropped", "released", "waves"])
def test_a_view_keeps_its_expert_and_no_other(engine, banks, how):
    if how == "dropped":
        planes = engine.acquire(1, [6, 5]).planes(6)
    elif how == "released":
        with engine.acquire(1, [6, 5]) as lease:
            planes = lease.planes(6)
    else:
        [planes] = [lease.planes(6) for lease in engine.waves(1, [6, 5]) if 6 in lease.ids]
    planes = {name: np.from_dlpack(plane) for name, plane in planes.items()}
    for ids in ([0, 1, 2], [3, 4, 7]) * 3:
        engine.acquire(1, ids).release()
    assert np.array_equal(joined(planes), banks[1][6])
    with pytest.raises(understage.SlotsBusyError):
        engine.acquire(1, [0, 1, 2, 3])
    del planes
    assert sorted(engine.acquire(1, [0, 1, 2, 3]).slots) == [0, 1, 2, 3]


def test_slots_out_gets_zeros_after_an_error(engine):
    out = np.full((2, 2), -1, np.int32)
    with engine.acquire(1, [[5, 9], [9, 2]], slots_out=out) as lease:
        assert out.ravel().tolist() == list(lease.slots)
        with pytest.raises(understage.CapacityError):
            engine.acquire(1, [0, 1, 3, 4], slots_out=out)
    assert not out.any()
    with pytest.raises(understage.RequestError, match="int32"):
        engine.acquire(1, [0], slots_out=np.zeros(1, np.int64))
    with pytest.raises(understage.RequestError, match="expected 1 x 1 values"):
        engine.acquire(1, [0], slots_out=out)


@pytest.mark.parametrize("slots", [1, 4])
def test_waves_hold_each_expert_once(experts_file, banks, slots):
    engine = understage.open(experts_file, slots=slots)
    seen = []
    engine.acquire(3, [7]).release()
    waves = engine.waves(3, list(range(EXPERTS)) * 2)
    assert waves.resident == (7,)
    for lease in waves:
        seen += lease.ids
        for expert in lease.ids:
            assert np.array_equal(joined(lease.planes(expert)), banks[3][expert])
    assert seen[0] == 7
    assert sorted(seen) == list(range(EXPERTS))


def test_leaving_waves_early_frees_their_slots(engine):
    with engine.waves(1, range(EXPERTS)) as waves:
        next(waves)
    assert list(waves) == []
    assert len(engine.acquire(1, [7, 8, 9, 10]).slots) == 4


def test_views_are_read_only_and_outlive_their_engine(experts_file, banks):
    with understage.open(experts_file, slots=4) as engine, engine.acquire(1, [6]) as lease:
        planes = {name: np.from_dlpack(plane) for name, plane in lease.planes(6).items()}
    del engine, lease
    gc.collect()
    assert not planes["gate"].flags.writeable
    assert np.array_equal(joined(planes), banks[1][6])


def test_a_hint_spares_the_acquire_its_read(engine):
    engine.hint_experts(1, [5])
    assert any(engine.stats().experts_read for _ in range(10_000_000))
    engine.acquire(1, [5])
    assert (engine.stats().experts_read, engine.stats().expert_staging_hits) == (1, 1)


def test_wrong_requests(engine, experts_file):
    with pytest.raises(understage.RequestError, match="layer 2 has no routed experts"):
        engine.acquire(2, [0])
    with pytest.raises(understage.RequestError, match="has no chunk experts"):
        engine.waves(1, [0], chunk_experts=True)
    with pytest.raises(understage.RequestError, match="no expert 11"):
        engine.submit_acquire(1, [11])
    with pytest.raises(understage.CapacityError, match="in waves"):
        engine.acquire(1, range(5))
    with pytest.raises(understage.RequestError, match="needs an engine on a GPU"):
        engine.acquire(1, [0], stream=0)
    with pytest.raises(understage.RequestError, match="serves no experts"):
        understage.open(experts_file).slot_arrays(1)


def test_slots_shrink_and_grow_and_a_lease_keeps_its_bytes(experts_file, banks):
    with understage.open(experts_file, slots=EXPERTS, pipeline="inline") as engine:
        most = engine.slot_bytes
        with engine.acquire(1, range(EXPERTS)) as lease:
            assert engine.slot_bytes > (least := engine.resize_slots(0))
            assert np.array_equal(joined(lease.planes(10)), banks[1][10])
        engine.acquire(1, []).release()
        assert engine.slot_bytes == least < most == engine.resize_slots("1GiB") == engine.slot_bytes
