#!/usr/bin/env python3
"""Draw the --json figures of compare.py or latency.py.

From compare.py: CPU per request as a share of the better peer's. A workload that no peer can do is left out.
From latency.py: the median and the 99th percentile of round trips, against the offered rate.
"""
import argparse
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

TITLE = "CPU per request, as a share of the better peer's (shorter is better)"
CURVE_TITLE = "Round trips at a fixed offered rate (lower is better)"
DOCS = Path(__file__).parent.parent / "docs"
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 720, 100, 44, 62, 14, 12
PLOT_WIDTH, PLOT_HEIGHT, PLOT_GAP = 260, 190, 76
# A curve that leaves the plot has saturated.
LEAST_MICROS, MOST_MICROS = 10, 100_000

# Mid-tones on no background, so that light and dark pages both show them.
INK = "#79818b"
PEER_COLOURS = {"twemproxy": "#9aa3ad", "memcached-proxy": "#c99a4b", "memcached": "#c99a4b"}
FLOOR_COLOUR = "#6fae9b"
OWN_COLOURS = ("#2f81f7", "#2da44e", "#a371f7", "#e5534b", "#1b9aaa")

Shares = dict[str, dict[str, float]]
# By offered rate, program and figure.
Curve = dict[str, dict[str, dict[str, float]]]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{BAR - 2}" rx="2" fill="{colour}"/>'


def legend(colours: dict[str, str]) -> Iterator[str]:
    x = LEFT
    for program, colour in colours.items():
        yield bar(x, 32, BAR - 2, colour) + text(x + 18, 43, program)
        x += 36 + 8 * len(program)


def colours_of(programs: Iterable[str]) -> dict[str, str]:
    own, known = itertools.cycle(OWN_COLOURS), PEER_COLOURS | {"relay": FLOOR_COLOUR}
    return {program: known.get(program) or next(own) for program in dict.fromkeys(programs)}


def picture(title: str, colours: dict[str, str], parts: list[str], height: float) -> str:
    return "\n".join([
        (f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
         f'role="img" font-family="system-ui, sans-serif" font-size="13" fill="{INK}">'),
        f"<title>{escape(title)}</title>", text(LEFT, 18, title, 'font-size="14" font-weight="600"'),
        *legend(colours), *parts, "</svg>\n"])


def draw_shares(shares: Shares) -> str:
    colours = colours_of(program for row in shares.values() for program in row)
    scale = (WIDTH - LEFT - RIGHT) / max(share for row in shares.values() for share in row.values())
    parts = []
    y = TOP
    for workload, row in shares.items():
        parts.append(text(LEFT - 10, y + len(row) * BAR / 2 + 3, workload, 'text-anchor="end"'))
        for program, share in row.items():
            # A label that the line at 1 would cross goes after it.
            end = share * scale if share * scale < scale - 36 else max(share, 1) * scale
            parts += [bar(LEFT, y, share * scale, colours[program]),
                      text(LEFT + end + 5, y + 10, f"{share:.2f}", 'font-size="11"')]
            y += BAR
        y += GAP
    parts.append(f'<path d="M{LEFT + scale:.1f} {TOP - 6}V{y - 6}" stroke="{INK}" stroke-dasharray="3 3"/>')
    return picture(TITLE, colours, parts, y)


def plot(curve: Curve, figure: str, colours: dict[str, str], left: float, top: float) -> Iterator[str]:
    most, bottom = max(map(int, curve)), top + PLOT_HEIGHT

    def y(micros: float) -> float:
        share = math.log(max(micros / LEAST_MICROS, 1), MOST_MICROS / LEAST_MICROS)
        return bottom - PLOT_HEIGHT * min(share, 1)

    for micros in (10, 100, 1000, 10_000, 100_000):
        yield f'<path d="M{left} {y(micros):.1f}h{PLOT_WIDTH}" stroke="{INK}" stroke-opacity="0.25"/>'
        yield text(left - 6, y(micros) + 4, f"{micros / 1000:g} ms", 'font-size="11" text-anchor="end"')
    for rate in list(curve)[1::2]:
        yield text(left + PLOT_WIDTH * int(rate) / most, bottom + 15, f"{int(rate) / 1000:.0f}k/s",
                   'font-size="11" text-anchor="middle"')
    for program, colour in colours.items():
        points = (f"{left + PLOT_WIDTH * int(rate) / most:.1f},{y(row[program][figure]):.1f}"
                  for rate, row in curve.items())
        yield f'<polyline points="{" ".join(points)}" fill="none" stroke="{colour}" stroke-width="2"/>'


def draw_curves(curves: dict[str, Curve]) -> str:
    colours = colours_of(program for curve in curves.values() for row in curve.values() for program in row)
    parts, top = [], TOP + 24
    for workload, curve in curves.items():
        for left, name in ((LEFT, "p50"), (LEFT + PLOT_WIDTH + PLOT_GAP, "p99")):
            parts += [text(left, top - 10, f"{workload}, {name}"), *plot(curve, f"{name}_us", colours, left, top)]
        top += PLOT_HEIGHT + 54
    return picture(CURVE_TITLE, colours, parts, top - 30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path, nargs="?", help="by default, the picture in docs/")
    args = parser.parse_args()
    results = json.loads(args.json.read_text())
    if "curves" in results:
        (args.svg or DOCS / "latency.svg").write_text(draw_curves(results["curves"]))
        return
    shares = {workload: {program: figures["cpu_share"] for program, figures in row.items()}
              for workload, row in results.items() if PEER_COLOURS.keys() & row.keys()}
    if not shares:
        raise SystemExit("no peer took part in that run")
    (args.svg or DOCS / "performance.svg").write_text(draw_shares(shares))


if __name__ == "__main__":
    main()
