"""Draws the output of `tensorlab bench --json` as bars, a panel for each workload.

tensorlab bench train train-small train-bf16 --json | python benchmarks/chart.py > docs/train.svg
"""

import json
import sys
from collections.abc import Iterator
from html import escape
from typing import Any

WIDTH, LABELS, BARS, ROW = 640, 150, 400, 22  # pixels


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def rows(workloads: list[dict[str, Any]]) -> Iterator[str]:
    """The picture, a row at a time, each drawn from y = 0."""
    for workload in workloads:
        title = f"{workload['name']} ({workload['precision']}): time of a step, shorter is better"
        yield ""
        yield text(12, 15, title, 'font-weight="bold"')
        timed = [result for result in workload["results"] if result["seconds"]]
        longest = max(result["seconds"] for result in timed)
        for result in timed:
            length = BARS * result["seconds"] / longest
            colour = "#1f6feb" if result["name"].startswith("tensorlab") else "#afb8c1"
            milliseconds = result["seconds"] * 1000
            label = f"{milliseconds:.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"
            yield (
                text(LABELS - 8, 15, result["name"], 'text-anchor="end"')
                + f'<rect x="{LABELS}" y="3" width="{length:.0f}" height="16" fill="{colour}"/>'
                + text(LABELS + length + 6, 15, label)
            )


def main() -> None:
    drawn = list(rows(json.load(sys.stdin)["workloads"]))[1:]
    size = f'width="{WIDTH}" height="{ROW * (len(drawn) + 1)}"'
    font = 'font-family="sans-serif" font-size="13"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>')
    print(f'<rect {size} fill="white"/>')
    for number, row in enumerate(drawn):
        if row:
            print(f'<g transform="translate(0 {ROW * number + ROW // 2})">{row}</g>')
    print("</svg>")


if __name__ == "__main__":
    main()
