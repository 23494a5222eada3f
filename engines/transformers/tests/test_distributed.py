import json
import os
from pathlib import Path

import pytest

import tiny_models
from support import free_port

pytestmark = pytest.mark.full


def test_two_ranks_give_the_single_rank_results_and_each_read_half(
    run_python, large_table, tmp_path
):
    model = tiny_models.save("qwen4_exp", tmp_path / "model")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    script = [Path(__file__).with_name("ranks.py"), large_table, model, tmp_path]
    run_python(*torchrun, *loopback, *script, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})

    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    print(reports)
    assert [report["heads"] for report in reports] == [[0, 2, 4], [1, 3]]
    assert sum(report["expert_share"] for report in reports) == pytest.approx(1)
    for report in reports:
        assert report["same_rows"]
        assert report["same_logits"]
        assert 0.45 < report["row_share"] < 0.55
        assert 0.35 < report["expert_share"] < 0.65
