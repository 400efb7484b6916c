#!/usr/bin/env python3
"""Put each route under loads that are meant to hurt, and report peak memory and a bystander's worst wait.

    stress.py                                          target/release/shuntly, every case
    stress.py --binary ./shuntly --cases large --routes pool,stack

`bound` is the memory at rest, plus twice `buffer_memory`, plus the route's stores. The bystander reads
a small value from a server of its own, through the same proxy. In the `-shared` cases it takes the
route that is under load.
"""
import argparse
import json
import resource
import signal
import tempfile
from pathlib import Path

import stress_bounded
import stress_fair
from harness import Figures, names
from programs import SHUNTLY
from stage import BUFFER_MIB, Case, play, store_mib

CASES = {case.name: case for case in stress_bounded.CASES + stress_fair.CASES}
COLUMNS = {"rest_mib": "rest MiB", "peak_mib": "peak MiB", "bound_mib": "bound MiB", "wait_ms": "wait ms"}


def print_row(case: str, route: str, figures: Figures) -> None:
    cells = "".join(f"{figures[column]:10.1f}" if column in figures else f"{'-':>10}" for column in COLUMNS)
    others = (f"{name}={round(value, 1):g}" for name, value in figures.items()
              if name not in COLUMNS and (value or name != "bystander_failures"))
    print(f"{case:16}{route:12}{cells}  {' '.join(others)}", flush=True)


def main() -> None:
    routes = list(dict.fromkeys(route for case in CASES.values() for route in case.routes))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, default=SHUNTLY)
    parser.add_argument("--cases", type=names(list(CASES)), default=list(CASES), help=",".join(CASES))
    parser.add_argument("--routes", type=names(routes), default=routes, help=",".join(routes))
    parser.add_argument("--threads", type=int, default=1, help="the proxy's workers")
    parser.add_argument("--seconds", type=float, default=1, help="how long each load lasts")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Unwinding is what stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results: dict[str, dict[str, Figures]] = {}
    print(f"{'case':16}{'route':12}" + "".join(f"{heading:>10}" for heading in COLUMNS.values()))
    with tempfile.TemporaryDirectory() as folder:
        for case in (CASES[name] for name in args.cases):
            for name in (name for name in case.routes if name in args.routes):
                route = case.routes[name]
                figures = play(case, route, args.binary.resolve(), Path(folder), args.threads, args.seconds)
                if case.settings == Case.settings:
                    figures["bound_mib"] = figures["rest_mib"] + 2 * BUFFER_MIB + store_mib(route)
                results.setdefault(case.name, {})[name] = figures
                print_row(case.name, name, figures)
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
