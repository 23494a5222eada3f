"""Only the end of a long history is converted, and that changes no result and no message."""

import array
import collections

import numpy as np
import pytest

import understage

LENGTH = 500


@pytest.fixture(scope="module")
def checkpoint(engram_file):
    return understage.Checkpoint(engram_file)


@pytest.fixture(
    params=[
        "lists",
        "tuples",
        "numpy",
        "arrays",
        "deques",
        pytest.param("torch", marks=pytest.mark.full),
    ]
)
def form(request):
    """Converts a matrix, or one of its rows."""
    if request.param == "torch":
        import torch

        return torch.tensor
    row_types = {"lists": list, "tuples": tuple, "deques": collections.deque}
    row = row_types.get(request.param, lambda values: array.array("q", values))

    def convert(values):
        if request.param == "numpy":
            return values
        return row(values.tolist()) if values.ndim == 1 else [row(each) for each in values.tolist()]

    return convert


@pytest.mark.parametrize("rows", [0, slice(None)], ids=["one", "batch"])
def test_a_long_history_gives_the_ids_of_the_whole_text(checkpoint, form, rows):
    random = np.random.default_rng(0)
    text = random.integers(0, checkpoint.tables[0].vocab_size, (3, LENGTH))
    mask = (random.random((3, LENGTH)) < 0.8).astype(int)
    whole = np.asarray(checkpoint.row_ids(text, mask=mask)).reshape(3, LENGTH, -1)
    history, tokens = text[rows, :-4], text[rows, -4:]
    ids = checkpoint.row_ids(form(tokens), history=form(history), mask=form(mask[rows]))
    assert np.array_equal(np.ravel(ids), whole[rows, -4:].ravel())


def test_histories_of_any_lengths_keep_their_own_masks(checkpoint):
    histories = [list(range(1, 200)), [], [7, 8], list(range(5, 105))]
    masks = [[int(at % 3 > 0) for at in range(len(history) + 1)] for history in histories]
    ids = checkpoint.row_ids([[9]] * 4, history=histories, mask=masks)
    for found, history, mask in zip(np.asarray(ids), histories, masks):
        assert np.array_equal(found, np.asarray(checkpoint.row_ids([*history, 9], mask=mask))[-1])


def test_the_start_of_a_long_history_is_not_read(checkpoint):
    history = [1, *["not a token"] * LENGTH, *range(20)]
    expected = checkpoint.row_ids([5], history=range(20))
    assert np.array_equal(checkpoint.row_ids([5], history=history), expected)


@pytest.mark.parametrize(
    ("last", "token", "mask", "message"),
    [
        (-1, 1, None, "history has -1 at position 499"),
        (10**6, 1, None, "token 1000000 at position 499"),
        (1, 10**6, None, "token 1000000 at position 500"),
        (1, 1, np.ones(LENGTH, int), "the mask has 500 entries, expected 500 for the history"),
    ],
)
def test_a_message_counts_from_the_start_of_the_history(
    checkpoint, form, last, token, mask, message
):
    history = np.array([1] * (LENGTH - 1) + [last])
    with pytest.raises(understage.RequestError, match=message):
        checkpoint.row_ids([token], history=form(history), mask=mask)
