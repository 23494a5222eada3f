#!/usr/bin/env python3
"""Times Python's calls for one token whose rows are in the cache, with each kind of argument."""

from __future__ import annotations

import argparse
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import understage

CALLS = 5000
ROUNDS = 9
LONG_HISTORY = 100_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    engine = understage.open(parser.parse_args().checkpoint)
    token, history, long = [7], [5, 6], [4] * LONG_HISTORY + [5, 6]
    ids = np.asarray(engine.checkpoint.row_ids(token, history=history))
    out = np.array(engine.gather(token, history=history, dtype="raw"))
    rows = np.array(engine.rows(ids, dtype="raw"))
    np_token, np_history, np_long = map(np.array, (token, history, long))
    pt_token, pt_history, pt_long, pt_ids, pt_out, pt_rows = map(
        torch.tensor, (token, history, long, ids, out, rows)
    )
    calls: dict[str, Callable[[], object]] = {
        "gather, lists": lambda: engine.gather(token, history=history, out=out),
        "gather, NumPy": lambda: engine.gather(np_token, history=np_history, out=out),
        "gather, torch": lambda: engine.gather(pt_token, history=pt_history, out=pt_out),
        "gather, NumPy, a new array": lambda: engine.gather(np_token, history=np_history),
        "gather, lists, a long history": lambda: engine.gather(token, history=long, out=out),
        "gather, NumPy, a long history": lambda: engine.gather(np_token, history=np_long, out=out),
        "gather, torch, a long history": lambda: engine.gather(
            pt_token, history=pt_long, out=pt_out
        ),
        "rows, NumPy": lambda: engine.rows(ids, out=rows),
        "rows, torch": lambda: engine.rows(pt_ids, out=pt_rows),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            times[name].append(timeit.timeit(call, number=CALLS) / CALLS)
    for name, seconds in times.items():
        print(f"{name}: {statistics.median(seconds) * 1e6:.1f} us")


if __name__ == "__main__":
    main()
