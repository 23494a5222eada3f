import pytest

import host
from two_ranks import Ranks


@pytest.fixture(scope="session", autouse=True)
def ranks(qwen_folders, tmp_path_factory):
    """Forks two ranks for later, and then makes this process the only rank of its own group."""
    server_args = host.configure(qwen_folders["bf16"])
    ranks = Ranks()
    host.join_group(server_args, tmp_path_factory.mktemp("group") / "rendezvous")
    yield ranks
    ranks.close()
