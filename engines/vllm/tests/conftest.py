import gc
import logging

import pytest

import host
import tiny_models
from two_ranks import Ranks


@pytest.fixture(scope="session")
def granite_folder(tmp_path_factory):
    return tiny_models.save("granitemoe", tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="session", autouse=True)
def ranks(granite_folder, tmp_path_factory):
    """Forks two ranks for later, and then makes this process the only rank of its own group."""
    config = host.configure(granite_folder)
    # vLLM collects garbage twice in each load, which is slow while all its modules are scanned.
    gc.freeze()
    ranks = Ranks()
    host.join_group(config, tmp_path_factory.mktemp("group") / "rendezvous")
    yield ranks
    ranks.close()
    gc.unfreeze()


@pytest.fixture
def log(caplog):
    """vLLM's logger passes nothing on to the root."""
    logger = logging.getLogger("vllm.understage")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
