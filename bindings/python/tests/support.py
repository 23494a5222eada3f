import socket

import numpy as np

import bundled
from cli import assert_same
from qwen_files import SMALL

TOKENS = bundled.prose(300, SMALL["vocab_size"])


def assert_bits(rows, expected):
    """`expected` is unsigned integers, so that NaNs and signed zeros count."""
    rows = np.asarray(rows)
    assert (rows.shape, rows.itemsize) == (expected.shape, expected.itemsize)
    assert_same(rows.view(expected.dtype), expected)


def joined(planes, read=np.asarray):
    return np.hstack([read(plane).ravel() for plane in planes.values()])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
