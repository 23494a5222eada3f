#!/usr/bin/env python3
"""Runs llama-server behind the launcher in a cgroup, with no figure, beside a greedy neighbour.

The neighbour takes 40% of the limit at full speed, and leaves. Meanwhile clients may send long
prompts and cancel requests. After each visit one request runs alone, and must give the same
probabilities as at the start. Making a cgroup needs root, or a delegated one.
"""

from __future__ import annotations

import argparse
import json
import random
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))
from cgroups import Cgroup, cgroup

NEIGHBOUR = "import sys, time; held = b'x' * (int(sys.argv[1]) << 20); time.sleep(1)"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PATIENCE_SECONDS = 20


def complete(port: int, prompt: list[int], timeout: float = 600, **options: object) -> Any:
    body = {"prompt": prompt, "n_predict": 8, "temperature": 0, "cache_prompt": False, **options}
    url = f"http://127.0.0.1:{port}/completion"
    with DIRECT.open(url, json.dumps(body).encode(), timeout=timeout) as response:
        return json.load(response)


def probe(port: int) -> Any:
    return complete(port, [50, 60, 70, 80], n_probs=3, id_slot=0)["completion_probabilities"]


def client(port: int, seed: int) -> None:
    """One request in four is long, and one in four is cancelled."""
    choose = random.Random(seed)
    prompt = [choose.randrange(10, 250) for _ in range(choose.choice([8, 30, 100, 900]))]
    if choose.randrange(4):
        complete(port, prompt, cache_prompt=True)
        return
    with suppress(TimeoutError):
        complete(port, prompt, timeout=0.5, n_predict=100)


def resident_mib(group: Cgroup) -> int:
    processes = (group.folders[0] / "cgroup.procs").read_text().split()
    return sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in processes) >> 8


def visit(group: Cgroup, port: int, number: int, arguments: argparse.Namespace) -> None:
    with ThreadPoolExecutor() as pool:
        seeds = range(number * arguments.clients, (number + 1) * arguments.clients)
        requests = [pool.submit(client, port, seed) for seed in seeds]
        neighbour = [sys.executable, "-c", NEIGHBOUR, str(arguments.mib * 2 // 5)]
        subprocess.run(neighbour, preexec_fn=group.enter, check=True)
        for request in requests:
            request.result()


def stress(group: Cgroup, port: int, arguments: argparse.Namespace) -> None:
    expected = probe(port)
    time.sleep(PATIENCE_SECONDS / 4)
    full, end = resident_mib(group), time.monotonic() + 60 * arguments.minutes
    number = 0
    while number < arguments.visits or time.monotonic() < end:
        visit(group, port, number, arguments)
        left = time.monotonic()
        while resident_mib(group) < 0.95 * full and time.monotonic() - left < PATIENCE_SECONDS:
            time.sleep(0.1)
        number += 1
        report = {"visit": number, "seconds_to_regrow": round(time.monotonic() - left, 1)}
        if probe(port) != expected:
            sys.exit(f"visit {number} changed the probabilities")
        print(json.dumps({**report, "resident_mib": resident_mib(group)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, required=True, help="the cgroup's limit")
    parser.add_argument("--visits", type=int, default=20, help="the fewest")
    parser.add_argument("--minutes", type=float, default=0, help="the shortest run")
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("command", nargs="+", help="understage llama -- llama-server -m MODEL")
    arguments = parser.parse_args()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [*arguments.command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        cgroup(arguments.mib) as group,
        subprocess.Popen(command, preexec_fn=group.enter) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(OSError):
                    probe(port)
                    break
                time.sleep(0.2)
            stress(group, port, arguments)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
