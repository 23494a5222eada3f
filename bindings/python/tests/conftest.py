import pytest

import expert_files
import understage
from engram_files import Engram
from support import SLOWLY


@pytest.fixture(scope="session")
def engram():
    return Engram.random()


@pytest.fixture(scope="session")
def engram_file(engram, tmp_path_factory):
    return engram.save(tmp_path_factory.mktemp("engram") / "model.gguf")


@pytest.fixture(scope="session")
def experts_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("experts") / "model.gguf"
    expert_files.save_gguf(path, {1: expert_files.Q2, 3: expert_files.Q2})
    return path


@pytest.fixture(scope="session")
def banks(experts_file):
    """Layer to [expert, byte], as the gguf package reads them."""
    return expert_files.gguf_banks(experts_file)


@pytest.fixture(params=["fused", "inline"])
def slow(request, large_table):
    with understage.open(large_table, config=SLOWLY, pipeline=request.param) as engine:
        yield engine
