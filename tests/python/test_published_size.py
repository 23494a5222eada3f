"""Right bytes in bounded memory, from sparse files of 51 GB and 203 GB."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import bundled
import sparse_files
from cli import assert_same

CHUNK = 2048
TOKENS = bundled.prose(2300)
# An image span across the end of the first chunk.
MASK = np.abs(np.arange(len(TOKENS)) - CHUNK) > 5
TABLE_BYTES = {"qwen": 51_200_245_760, "engram": 202_758_032_400}


@pytest.fixture(scope="module", params=TABLE_BYTES)
def sparse(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    try:
        model, path = getattr(sparse_files, request.param)(folder, TOKENS, MASK)
        assert sum(file.stat().st_size for file in folder.iterdir()) > TABLE_BYTES[request.param]
        yield SimpleNamespace(path=path, expected=model.expected(TOKENS, MASK))
    finally:
        shutil.rmtree(folder)


def check_gather(cli, sparse, **options):
    rows, report = cli.gather(sparse.path, TOKENS, MASK, chunk=CHUNK, sparse=True, **options)
    assert_same(rows, sparse.expected)
    # The child's own figure, because ru_maxrss starts from that of the process that forked it.
    assert (
        0
        < report["peak_rss_bytes"] - report["engine"]["cache_bytes"]
        < (128 << 20) + sparse.expected[:CHUNK].nbytes
    )
    return report["engine"]


def test_each_pipeline_and_reader(cli, sparse, pipeline, reader):
    engine = check_gather(cli, sparse, pipeline=pipeline, reader=reader)
    expected = {"pipeline": pipeline.stem, "reader": reader, "direct_io": cli.direct_io}
    assert {key: engine[key] for key in expected} == expected


def test_each_pipeline_on_cuda(cuda_cli, sparse, pipeline):
    assert check_gather(cuda_cli, sparse, pipeline=pipeline)["device"].startswith("cuda")
