"""Rows equal the reference's, for each kind of input and destination."""

import gc

import numpy as np
import pytest
from ml_dtypes import bfloat16

import understage
from support import TOKENS, assert_bits


@pytest.fixture(scope="module")
def engine(qwen_folder):
    with understage.open(qwen_folder) as engine:
        yield engine


@pytest.mark.parametrize(
    ("dtype", "name"), [("f32", "float32"), ("bf16", "bfloat16"), ("raw", "uint8")]
)
def test_one_line(qwen, qwen_folder, dtype, name):
    rows = understage.open(qwen_folder).gather(TOKENS, dtype=dtype)
    assert (rows.shape, rows.dtype, rows.device) == ((300, 2, 16, 160), name, "host")
    assert np.asarray(rows).dtype.name == name
    assert_bits(rows, qwen.expected(TOKENS, dtype=dtype))


def test_numpy_shares_the_memory_and_keeps_it(qwen, engine):
    rows = engine.gather(TOKENS)
    views = [np.from_dlpack(rows), np.asarray(rows), np.from_dlpack(rows.as_bytes())]
    assert {view.ctypes.data for view in views} == {rows.address}
    assert np.array(rows).ctypes.data != rows.address
    view = views[0]
    del rows, views
    gc.collect()
    assert_bits(view, qwen.expected(TOKENS, dtype="f32"))


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        list,
        tuple,
        lambda tokens: tokens.astype(np.int16),
        lambda tokens: tokens.astype(np.uint64),
        lambda tokens: tokens.astype(">i4"),
        lambda tokens: np.repeat(tokens, 2)[::2],
        lambda tokens: np.frombuffer(tokens.tobytes(), tokens.dtype),
        lambda tokens: tokens[None],
    ],
)
def test_each_form_of_input(qwen, engine, form):
    assert_bits(engine.gather(form(TOKENS[:20]), dtype="bf16"), qwen.expected(TOKENS[:20]))


def test_ragged_batch_with_histories(qwen, engine):
    tokens = [TOKENS[10:15], [], TOKENS[:3].tolist()]
    history = [TOKENS[:10], [7], []]
    expected = qwen.expected(TOKENS)[np.r_[10:15, :3]]
    assert_bits(engine.gather(tokens, history=history, dtype="bf16"), expected)


def test_rows_of_a_matrix_are_separate_sequences(qwen, engine):
    batch = TOKENS[:12].reshape(3, 4)
    expected = np.concatenate([qwen.expected(each) for each in batch])
    assert_bits(engine.gather(batch, dtype="bf16"), expected)


def test_engram_with_a_mask_over_history_and_tokens(engram, engram_file):
    tokens = TOKENS[:40] % len(engram.token_map)
    mask = np.arange(40) % 7 != 2
    engine = understage.open(engram_file, config={"io": {"direct": "off"}})
    rows = engine.gather(tokens[10:], history=tokens[:10], mask=mask, dtype="bf16")
    assert_bits(rows, engram.expected(tokens, mask)[10:])


def test_tables_and_heads(qwen, engine):
    rows = engine.gather(TOKENS, tables=[1], heads=range(15, 0, -4), dtype="bf16")
    assert_bits(rows, qwen.expected(TOKENS)[:, 1:, 15:0:-4])


def test_rows_by_the_ids_of_the_hash(qwen, engine):
    ids = engine.checkpoint.row_ids(TOKENS[5:], history=TOKENS[:5], table=1)
    assert np.array_equal(ids, qwen.row_ids(3, TOKENS)[5:])
    expected = qwen.expected(TOKENS)[5:, 1]
    assert_bits(engine.rows(ids, table=1, dtype="bf16"), expected)
    assert_bits(engine.submit_rows(ids, table=1, dtype="bf16").result(), expected)


def test_nothing(engine):
    assert np.asarray(engine.gather([])).shape == (0, 2, 16, 160)
    assert engine.rows([], out=np.empty((0, 160), np.float32)).shape == (0, 160)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(np.float32, "f32"), (bfloat16, "bf16"), (np.uint16, "bf16"), (np.uint8, "raw")],
)
def test_out_gives_the_type(qwen, engine, kind, dtype):
    out = np.empty((300, 2, 16, 160), kind)
    assert engine.gather(TOKENS, out=out) is out
    assert_bits(out, qwen.expected(TOKENS, dtype=dtype))


def test_out_with_gaps_between_tokens(qwen, engine):
    wide = np.full((300, 2 * 16 * 160 + 10), 7, np.uint16)
    engine.gather(TOKENS, out=wide[:, 4:-6])
    assert_bits(wide[:, 4:-6], qwen.expected(TOKENS).reshape(300, -1))
    assert (wide[:, :4] == 7).all()
    assert (wide[:, -6:] == 7).all()


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([1, -1], {}, "tokens has -1 at position 1"),
        (np.array([1, -1], np.int8), {}, "tokens has -1 at position 1"),
        (np.array([1 << 32]), {}, "tokens has 4294967296"),
        ([1 << 70], {}, "out of range"),
        ([1000], {}, "token 1000 at position 0 is outside the vocabulary"),
        (zeros(1, 1, 1, dtype=int), {}, r"shape \[1, 1, 1\]"),
        ([1, [2]], {}, "expected one shape"),
        (5, {}, r"shape \[\]"),
        ([[1], [2]], {"history": [3]}, "history has 1 sequences, expected 2"),
        ([1], {"history": [3], "mask": [1]}, "the mask has 1 entries"),
        ([1], {"mask": [2]}, "mask holds 2"),
        ([1], {"heads": [16]}, "there is no head 16"),
        ([1], {"tables": []}, "the list of tables is empty"),
        ([1], {"dtype": "f16"}, 'unknown dtype "f16"'),
        ([1], {"priority": "soon"}, 'unknown priority "soon"'),
        ([1], {"stream": 0}, "needs out on a GPU"),
        ([1], {"stream": 0, "out": zeros(5120)}, "needs out on a GPU"),
        ([1], {"out": zeros(5121)}, "expected 1 x 5120 values"),
        ([1], {"out": zeros(5120, dtype=np.float16)}, "another type"),
        ([1], {"out": zeros(5120), "dtype": "bf16"}, "holds float32, expected bfloat16"),
        ([1, 2], {"out": zeros(2, 10240)[:, ::2]}, "gaps only between"),
        ([1, 2], {"out": zeros(2, 5120)[::-1]}, "gaps only between"),
        ([1, 2], {"out": zeros(5120, 2).T}, "gaps only between"),
    ],
)
def test_wrong_requests(engine, tokens, options, message):
    with pytest.raises(understage.RequestError, match=message):
        engine.gather(tokens, **options)


def test_wrong_types(engine):
    for tokens in ([1.0], np.ones(2), "12", None, {1}):
        with pytest.raises(TypeError, match="expected integers"):
            engine.gather(tokens)
    with pytest.raises(TypeError, match="out is a list"):
        engine.gather([1], out=[0] * 5120)
    # NumPy 1 refuses the export itself.
    with pytest.raises((understage.RequestError, BufferError), match=r"read-?only"):
        engine.gather([1], out=np.frombuffer(bytes(5120), np.uint8))
    endless = []
    endless.append(endless)
    with pytest.raises(understage.RequestError, match="dimensions"):
        engine.gather(endless)


def test_hints_fill_the_cache(qwen_folder):
    engine = understage.open(qwen_folder)
    for hint in (lambda: engine.hint_gather([5]), lambda: engine.hint_rows([9], table=1)):
        before = engine.stats().reads
        hint()
        for _ in range(10_000_000):
            if engine.stats().reads > before:
                break
        assert engine.stats().reads > before
        engine.gather([5])
