#!/usr/bin/env python3
"""Measure what being watched costs shuntly, in CPU time per request.

    watching.py                                        target/release/shuntly
    watching.py --binary ./shuntly --before ./older    also against a build that has no tap

Each ratio is to the run that nobody watches, and that run's is to --before. The tools share CPU 1 with
the load generator. `watch` has a filter that nothing passes; `watch-all` has none, and so loses lines.
"""
import contextlib
import json
import shlex
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from harness import Harness, names, options, prepared, start_backends
from processes import free_port
from programs import SHUNTLY, shuntly
from workloads import WORKLOADS, Workload

TOOLS = {"top": ["top", "--json"], "watch": ["watch", "--prefix", "none:"], "watch-all": ["watch"]}


@contextlib.contextmanager
def running(binary: Path, tool: str, admin: int) -> Iterator[None]:
    """Yields once the proxy feeds the tool: `watch` says so, and `top` prints its first summary."""
    command = ["taskset", "-c", "1", str(binary), *TOOLS[tool], "--admin", f"127.0.0.1:{admin}"]
    output = subprocess.PIPE if tool == "top" else subprocess.DEVNULL
    with subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, pipesize=1 << 20) as process:
        try:
            pipe = process.stdout or process.stderr
            if not (pipe and pipe.readline().startswith((b"{", b"watching"))):
                raise SystemExit(f"{tool} did not start")
            yield
            if process.poll() is not None:
                raise SystemExit(f"{tool} ended early")
        finally:
            process.kill()


def cpu_us(harness: Harness, binary: Path, tool: str | None, workload: Workload, backends: list[int]) -> float:
    admin = free_port()
    program = shuntly(binary.name, f"{shlex.quote(str(binary))} {{flags}}", admin=admin)
    with (harness.serving(program, workload, backends) as (pid, port),
          running(binary, tool, admin) if tool else contextlib.nullcontext()):
        return harness.measure([pid], port, workload)["cpu_us"]


def main() -> None:
    parser = options(__doc__, seconds=1.5, proxies=False)
    parser.add_argument("--binary", type=Path, default=SHUNTLY)
    parser.add_argument("--before", type=Path, metavar="BINARY")
    parser.add_argument("--tools", type=names(list(TOOLS)), default=["top"], help=",".join(TOOLS))
    parser.add_argument("--workloads", type=names(list(WORKLOADS)), default=["fanin", "pipeline", "multiget"])
    parser.add_argument("--direct", action="store_true", help="serve from the embedded store")
    args = parser.parse_args()
    runs: dict[str, tuple[Path, str | None]] = {"before": (args.before.resolve(), None)} if args.before else {}
    runs |= {name: (args.binary.resolve(), name if name in TOOLS else None) for name in ["unwatched", *args.tools]}
    results = {}
    print(f"{'workload':12}{'run':12}{'CPU us/req':>11}{'ratio':>8}")
    with prepared(args) as harness, start_backends(0 if args.direct else 3) as backends:
        for workload in args.workloads:
            rounds = [{name: cpu_us(harness, binary, tool, WORKLOADS[workload], list(backends))
                       for name, (binary, tool) in runs.items()} for _ in range(args.rounds)]
            medians = results[workload] = {name: statistics.median(it[name] for it in rounds) for name in runs}
            for name, cpu in medians.items():
                base = medians["unwatched"] if name in TOOLS else medians.get("before", cpu)
                print(f"{workload:12}{name:12}{cpu:11.3f}{cpu / base:8.3f}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
