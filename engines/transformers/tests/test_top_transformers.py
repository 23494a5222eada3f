"""`understage top` shows a model of transformers'."""

import importlib
import json
import logging
import os
import subprocess
import time
from pathlib import Path

import pytest

import tiny_models
import understage

pytestmark = pytest.mark.full


def test_it_is_shown_until_it_is_closed(tmp_path, caplog):
    torch = importlib.import_module("torch")
    command = [
        Path(understage.__file__).with_name("_bin") / "understage",
        "top",
        "--once",
        "--json",
    ]

    def shown():
        engines = json.loads(subprocess.check_output(command))["engines"]
        return [engine for engine in engines if engine["model"] == str(folder)]

    folder = tiny_models.save("mixtral", tmp_path)
    with caplog.at_level(logging.INFO, "understage"):
        model = understage.transformers.load(folder, slots=4)
        engine = understage.transformers.engine_of(model)
        model.generate(torch.arange(3, 23).view(2, 10), max_new_tokens=4, min_new_tokens=4)
        deadline = time.monotonic() + 60
        while shown()[0]["state"] != "idle" or not shown()[0]["work"]:
            assert time.monotonic() < deadline
        importlib.import_module("understage.transformers._load").log_totals(engine)

    [found] = shown()
    assert (found["host"], found["pid"]) == ("transformers", os.getpid())
    tokens = {phase: work["total"]["tokens"] for phase, work in found["work"].items()}
    assert tokens == {"prompts": 20, "generation": 6}
    assert found["expert_requests"] == engine.stats().expert_requests
    assert found["total_slots"] == sum(pool.slots for pool in engine.info.slot_pools)
    assert f"serving {folder}: {100 * found['total_slots'] // 24}% of the experts" in caplog.text
    assert caplog.messages[-1].endswith(found["verdict"])
    engine.close()
    assert shown() == []
