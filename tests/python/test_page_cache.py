"""Opening and gathering leave the table out of the page cache."""

import json
import mmap

import numpy as np
import pytest

import bundled
import gguf_files
import machine
from engram_files import Engram, tensor_name
from qwen_files import Qwen


def qwen(folder):
    path = Qwen.random(ngram_vocab_size_base=4000).save(folder) / "model.safetensors"
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    shards = [entry["data_offsets"] for name, entry in header.items() if ".shard_" in name]
    return folder, path, start + np.min(shards), start + np.max(shards)


def engram(folder):
    path = Engram.random().save(folder / "model.gguf")
    tensors = gguf_files.read_tensors(path)
    first = tensors[tensor_name(1)]
    last = tensors[tensor_name(14)]
    return path, path, first.data_offset, last.data_offset + last.n_bytes


@pytest.mark.parametrize("write", [qwen, engram])
def test_no_page_of_the_table_is_cached(cli, tmp_path, write, reader):
    if not cli.direct_io or machine.is_in_memory(tmp_path):
        pytest.skip("this file system cannot read past the page cache")
    checkpoint, path, start, end = write(tmp_path)
    machine.evict(path)
    if machine.cached_pages(path).any():
        pytest.skip("this file system keeps pages that it is asked to drop")

    _, report = cli.gather(checkpoint, bundled.prose(500, vocab_size=600), reader=reader)
    assert report["engine"]["direct_io"] is True
    # The pages at either end are shared with the header or another tensor.
    inside = machine.cached_pages(path)[-(-start // mmap.PAGESIZE) : end // mmap.PAGESIZE]
    assert inside.size > 1000
    assert np.flatnonzero(inside).tolist() == []
