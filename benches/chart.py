#!/usr/bin/env python3
"""Draw compare.py's --json figures: CPU per request as a share of the better peer's.

A workload that no peer can do has no share, and is left out.
"""
import argparse
import itertools
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path

TITLE = "CPU per request, as a share of the better peer's (shorter is better)"
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 720, 100, 44, 62, 14, 12

# Mid-tones on no background, so that light and dark pages both show them.
INK = "#79818b"
PEER_COLOURS = {"twemproxy": "#9aa3ad", "memcached-proxy": "#c99a4b", "memcached": "#c99a4b"}
OWN_COLOURS = ("#2f81f7", "#2da44e", "#a371f7", "#e5534b", "#1b9aaa")

Shares = dict[str, dict[str, float]]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{BAR - 2}" rx="2" fill="{colour}"/>'


def legend(colours: dict[str, str]) -> Iterator[str]:
    x = LEFT
    for program, colour in colours.items():
        yield bar(x, 32, BAR - 2, colour) + text(x + 18, 43, program)
        x += 36 + 8 * len(program)


def draw(shares: Shares) -> str:
    own = itertools.cycle(OWN_COLOURS)
    programs = dict.fromkeys(program for row in shares.values() for program in row)
    colours = {program: PEER_COLOURS.get(program) or next(own) for program in programs}
    scale = (WIDTH - LEFT - RIGHT) / max(share for row in shares.values() for share in row.values())
    parts = [text(LEFT, 18, TITLE, 'font-size="14" font-weight="600"'), *legend(colours)]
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
    return "\n".join([
        (f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}" role="img" '
         f'font-family="system-ui, sans-serif" font-size="13" fill="{INK}">'),
        f"<title>{escape(TITLE)}</title>", *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path, nargs="?", default=Path(__file__).parent.parent / "docs/performance.svg")
    args = parser.parse_args()
    shares = {workload: {program: figures["cpu_share"] for program, figures in row.items()}
              for workload, row in json.loads(args.json.read_text()).items() if PEER_COLOURS.keys() & row.keys()}
    if not shares:
        raise SystemExit("no peer took part in that run")
    args.svg.write_text(draw(shares))


if __name__ == "__main__":
    main()
