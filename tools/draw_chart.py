#!/usr/bin/env python3
"""Draws the result of `understage bench --json` as an SVG for light and dark pages."""

from __future__ import annotations

import argparse
import json
import math
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

SIDES = {
    "understage": "Understage",
    "freetoken": "FreeToken's method",
    "mmap": "mmap",
    "pread": "serial pread",
}
FAMILIES = {"qwen": "Qwen PLE", "engram": "DeepSeek Engram"}
WORKLOADS = ("prefill", "decode")
TEXTS = ("prose", "code")

# An image cannot see its page's theme, so each colour has enough contrast on white and on black.
INK = "#737c87"
OURS = "#2f81f7"
THEIRS = "#8c959f"
MARGIN = 12
PANEL_WIDTH = 420
LABEL_WIDTH = 140
BAR_WIDTH = 150
LINE = 24


@dataclass
class Panel:
    title: str
    rates: dict[str, float]
    speedup: float | None


def geometric_mean(values: list[float]) -> float:
    return math.exp(sum(map(math.log, values)) / len(values))


def real_text_runs(family: dict[str, Any]) -> list[dict[str, Any]]:
    return [run for run in family["runs"] if run["text"] in TEXTS and run["workload"] in WORKLOADS]


def panels_of(family: dict[str, Any]) -> list[Panel]:
    panels = []
    for workload in WORKLOADS:
        runs = [run for run in real_text_runs(family) if run["workload"] == workload]
        if not runs:
            continue
        rates = {
            side: geometric_mean([run["sides"][side]["tokens_per_second"] for run in runs])
            for side in SIDES
            if side in runs[0]["sides"]
        }
        speedups = [run["speedup"]["best"] for run in runs if run["speedup"]]
        title = f"{FAMILIES[family['family']]}, {workload}"
        panels.append(Panel(title, rates, geometric_mean(speedups) if speedups else None))
    return panels


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(content, quote=False)}</text>'


def draw_panel(panel: Panel, left: int, top: int) -> list[str]:
    shapes = [text(left, top + 16, panel.title, ' font-size="15" font-weight="600"')]
    bars = left + LABEL_WIDTH
    for line, (side, rate) in enumerate(panel.rates.items(), 1):
        y = top + line * LINE + 4
        width = BAR_WIDTH * rate / max(panel.rates.values())
        is_ours = side == "understage"
        emphasis = f' fill="{OURS}" font-weight="600"' if is_ours else ""
        figure = f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"
        figure += f" ({panel.speedup:.1f}x)" if is_ours and panel.speedup else ""
        shapes += [
            text(bars - 8, y + 13, SIDES.get(side, side), f' text-anchor="end"{emphasis}'),
            f'<rect x="{bars}" y="{y}" width="{width:.1f}" height="17" rx="2" '
            f'fill="{OURS if is_ours else THEIRS}"/>',
            text(bars + width + 6, y + 13, figure, emphasis),
        ]
    return shapes


def draw(result: dict[str, Any]) -> str:
    rows = [panels for panels in map(panels_of, result["families"]) if panels]
    if not rows:
        raise ValueError("it has no prefill or decode run on prose or code")
    used = {run["text"] for family in result["families"] for run in real_text_runs(family)}
    texts = "geometric mean of prose and code" if len(used) > 1 else used.pop()
    machine = result["machine"]
    captions = [
        f"Tokens a second from a cold start, {texts}. In brackets: against the best baseline.",
        f"{machine['processor'] or 'Linux'}, {machine['cores']} cores.",
    ]
    return to_svg(rows, captions)


def to_svg(rows: list[list[Panel]], captions: list[str]) -> str:
    """A row has up to two panels, and there are two captions."""
    shapes = []
    top = MARGIN
    for panels in rows:
        for column, panel in enumerate(panels):
            shapes += draw_panel(panel, MARGIN + column * PANEL_WIDTH, top)
        top += (max(len(panel.rates) for panel in panels) + 2) * LINE
    shapes += [text(MARGIN, top + 18 * line, caption) for line, caption in enumerate(captions)]
    width = 2 * MARGIN + 2 * PANEL_WIDTH
    height = top + 18 + MARGIN
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" fill="{INK}" font-size="13" '
        'font-family="system-ui, Helvetica, Arial, sans-serif">'
    )
    return "\n".join([start, f"<title>{captions[0]}</title>", *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="what `understage bench --json` printed")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    try:
        arguments.chart.write_text(draw(json.loads(arguments.result.read_text())))
    except OSError as error:
        sys.exit(f"error: {error}")
    except (KeyError, TypeError) as error:
        sys.exit(f"error: {arguments.result} is not a result of `understage bench`: {error!r}")
    except ValueError as error:
        sys.exit(f"error: {arguments.result}: {error}")


if __name__ == "__main__":
    main()
