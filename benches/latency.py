#!/usr/bin/env python3
"""Measure round trips at fixed offered rates, up to saturation, beside the peers that compare.py finds.

Requests fall due at random times, whether or not earlier ones are answered, and each is timed from then.
The rates are shares of the most that the faster peer serves when its clients never pause.
--proxy is as in compare.py. chart.py draws the --json figures.
"""
import json
from dataclasses import replace

from harness import Figures, Harness, medians, names, options, prepared, print_heading, print_rows, start_backends
from programs import FLOOR, Program, peers, shuntly, templates
from workloads import WORKLOADS, Workload

COLUMNS = ["per_second", "cpu_us", "p50_us", "p99_us", "p50_share", "p99_share"]
LOADS = (0.1, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 1.75)


def curve(harness: Harness, programs: list[Program], workload: Workload) -> dict[int, dict[str, Figures]]:
    """Median figures of each program, by the requests that are offered in a second."""
    saturated = harness.compare(peers() or programs, workload)
    most = max(figures["per_second"] for figures in saturated.values())
    samples: dict[int, dict[str, list[Figures]]] = {int(round(most * load, -2)): {} for load in LOADS}
    with start_backends(3) as backends:
        for program in programs * harness.rounds:
            with harness.serving(program, workload, list(backends)) as (pid, port):
                for rate, rows in samples.items():
                    paced = replace(workload, rate=rate // workload.depth, connects_first=True)
                    figures = harness.measure([pid], port, paced)
                    if figures["per_second"] > 1.5 * rate:
                        raise SystemExit(f"the load generator offered more than {rate} a second: {figures}")
                    rows.setdefault(program.name, []).append(figures)
    return {rate: medians(rows) for rate, rows in samples.items()}


def main() -> None:
    parser = options(__doc__, seconds=0.5)
    parser.add_argument("--workloads", type=names(["fanin", "pipeline", "multiget", "large"]), default=["fanin"])
    args, results = parser.parse_args(), {}
    programs = [*peers(), FLOOR, *(shuntly(name, command) for name, command in templates(args.proxy).items())]
    with prepared(args) as harness:
        for name in args.workloads:
            results[name] = curve(harness, programs, WORKLOADS[name])
            print_heading(f"{name}, offered", COLUMNS)
            for rate, figures in results[name].items():
                print_rows(str(rate), COLUMNS, figures)
    if args.json:
        args.json.write_text(json.dumps({"curves": results}))


if __name__ == "__main__":
    main()
