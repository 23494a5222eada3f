#!/usr/bin/env python3
"""Checks what `understage top` says, and measures what it costs.

It generates with llama-cpp-python from a cold start, while `top` follows. If the verdict names more
memory, it runs again with that much more. Making a cgroup needs root, or a delegated one.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))
from cgroups import MIB, DiskLimit, drop_from_page_cache, run_limited

PROMPT_TOKENS = 32


def processor_seconds(task: Path) -> float:
    return int((task / "schedstat").read_text().split()[0]) / 1e9


def generate(model: str, mib: int, tokens: int) -> None:
    """The measured process."""
    import llama_cpp

    import understage

    understage.llama_cpp.enable(memory=mib * MIB, always=True)
    llama = llama_cpp.Llama(model, n_ctx=1024, n_threads=2, verbose=False)
    command = [str(Path(understage.__file__).with_name("_bin") / "understage"), "top"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as top:
        marks = [time.monotonic()]
        for _ in llama.generate(list(range(PROMPT_TOKENS)), temp=0):
            marks.append(time.monotonic())
            if len(marks) > tokens + 1:
                break
        tasks = Path("/proc/self/task").iterdir()
        [writer] = [task for task in tasks if (task / "comm").read_text() == "us-status\n"]
        used = [processor_seconds(task) for task in (writer, Path(f"/proc/{top.pid}"))]
        top.kill()
    time.sleep(1)
    subprocess.run([*command, "--once"], stdout=sys.stderr, check=True)
    engines = json.loads(subprocess.check_output([*command, "--once", "--json"]))["engines"]
    [engine] = [each for each in engines if each["pid"] == int(Path("/proc/self").resolve().name)]
    work = engine["work"]["generation"]["total"]
    report = {
        "mib": mib,
        "tokens_per_second": round(tokens / (marks[-1] - marks[1]), 2),
        "by_top": round(work["tokens"] / work["token_seconds"], 2),
        "stalled_percent": round(100 * work["stalled_seconds"] / work["seconds"]),
        "writer_percent_of_a_core": round(100 * used[0] / (marks[-1] - marks[0]), 3),
        "top_percent_of_a_core": round(100 * used[1] / (marks[-1] - marks[0]), 3),
        "verdict": engine["verdict"],
    }
    print(json.dumps(report))


def measure(arguments: argparse.Namespace, mib: int) -> Any:
    drop_from_page_cache(arguments.model)
    disk = DiskLimit(arguments.model, arguments.disk_mb * 10**6) if arguments.disk_mb else None
    job = json.dumps([arguments.model, mib, arguments.tokens])
    result = run_limited([sys.executable, __file__, "--generate", job], 0, disk)
    if result is None:
        sys.exit("the run was killed")
    print(result[0].decode(), end="", flush=True)
    return json.loads(result[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--mib", type=int, required=True, help="the memory figure")
    parser.add_argument("--disk-mb", type=int, default=0, help="holds the disk to so many MB/s")
    parser.add_argument("--tokens", type=int, default=128, help="how many to generate")
    arguments = parser.parse_args()
    first = measure(arguments, arguments.mib)
    if more := re.search(r"([\d.]+) ([MG])iB more", first["verdict"]):
        mib = round(float(more[1]) * (1024 if more[2] == "G" else 1))
        second = measure(arguments, arguments.mib + mib)
        gain = second["tokens_per_second"] / first["tokens_per_second"]
        print(json.dumps({"measured_gain": round(gain, 2)}))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--generate"]:
        generate(*json.loads(sys.argv[2]))
    else:
        main()
