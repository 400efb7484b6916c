#!/usr/bin/env python3
"""Measure how a proxy's cost grows with its work, beside the peers that compare.py finds.

    servers    3 to 100 memcached processes, under the fanin and pipeline workloads
    clients    100 to 10,000, under fanin
    prefixes   10 to 10,000 in one route.prefix, under pipeline; shuntly only
    keys       50 to 5,000 in each get, under multiget
    memory     resident with two workers, at rest and per idle client at 10,000

Clients connect outside the measured window. Growth is CPU per key, over that of the sweep's first row.
--proxy is as in compare.py.
"""
import json
import resource
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from harness import Figures, Harness, names, options, prepared, print_heading, print_rows, start_backends
from processes import resident_mib
from programs import Program, peers, shuntly, templates
from workloads import FANIN, MULTIGET, PIPELINE, Workload

SWEEP_COLUMNS = ["cpu_us", "key_cpu_us", "growth", "cpu_share", "per_second", "peak_mib"]
MEMORY_COLUMNS = ["rest_mib", "client_bytes"]
PARTS = ["servers", "clients", "prefixes", "keys", "memory"]
IDLE = Workload(clients=10_000, keys=1_000, connects_first=True, twemproxy_mbuf=512)
# Long enough for a program to give back the buffers that it no longer needs.
SETTLE_SECONDS = 4


@dataclass(frozen=True)
class Point:
    size: int
    programs: list[Program]
    workload: Workload
    servers: int = 3


def tuned(workload: Workload) -> Workload:
    """With small values twemproxy does best on small buffers, and on its smallest with thousands of keys in flight."""
    crowded = max(workload.clients, workload.keys_per_get) >= 1000
    return replace(workload, connects_first=True, twemproxy_mbuf=512 if crowded else 2048)


def prefix_routes(digits: int) -> str:
    """Each key matches one of the prefixes, which all share its first 15 bytes. A key that matched none would fail."""
    return f"""
        local children = {{}}
        for n = 0, {10**digits - 1} do children[("user:item:00000%0{digits}d"):format(n)] = pools.main end
        return route.prefix(children)
    """


def sweeps(commands: dict[str, str], everyone: list[Program]) -> Iterator[tuple[str, str, list[Point]]]:
    """Each is the part that it belongs to, its title and its points."""
    def routed(digits: int) -> list[Program]:
        return [shuntly(name, command, prefix_routes(digits)) for name, command in commands.items()]

    # With fewer keys, filling a hundred servers does not take most of the run.
    fanin, pipeline = (replace(workload, keys=10_000) for workload in (FANIN, PIPELINE))
    for name, workload in (("fanin", fanin), ("pipeline", pipeline)):
        yield "servers", f"servers, {name}", [Point(n, everyone, workload, servers=n) for n in (3, 10, 30, 100)]
    yield "clients", "clients", [Point(n, everyone, replace(fanin, clients=n)) for n in (100, 1_000, 10_000)]
    yield "prefixes", "prefixes", [Point(10**digits, routed(digits), PIPELINE) for digits in (1, 2, 3, 4)]
    yield "keys", "keys", [Point(n, everyone, replace(MULTIGET, keys_per_get=n)) for n in (50, 500, 5_000)]


def sweep(harness: Harness, title: str, points: list[Point]) -> dict[int, dict[str, Figures]]:
    print_heading(title, SWEEP_COLUMNS)
    results = {}
    for point in points:
        results[point.size] = harness.compare(point.programs, tuned(point.workload), point.servers)
        for name, figures in results[point.size].items():
            figures["growth"] = figures["key_cpu_us"] / results[points[0].size][name]["key_cpu_us"]
        print_rows(str(point.size), SWEEP_COLUMNS, results[point.size])
    print()
    return results


def memory(harness: Harness, programs: list[Program]) -> dict[int, dict[str, Figures]]:
    """At rest, a program has stored a thousand keys and has no clients. Each idle client has made one request."""
    harness = replace(harness, threads=2)
    results = {}
    with start_backends(3) as backends:
        for program in programs:
            with harness.serving(program, IDLE, list(backends)) as (pid, port):
                time.sleep(SETTLE_SECONDS)
                rest = resident_mib(pid)
                with harness.clients(IDLE, port):
                    time.sleep(SETTLE_SECONDS)
                    grown = resident_mib(pid) - rest
            results[program.name] = {"rest_mib": rest, "client_bytes": grown * 2**20 / IDLE.clients}
    print_heading("idle clients", MEMORY_COLUMNS)
    print_rows(str(IDLE.clients), MEMORY_COLUMNS, results)
    return {IDLE.clients: results}


def main() -> None:
    parser = options(__doc__, seconds=0.8)
    parser.add_argument("--parts", type=names(PARTS), default=PARTS, help=",".join(PARTS))
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    commands = templates(args.proxy)
    everyone = peers() + [shuntly(name, command) for name, command in commands.items()]
    with prepared(args) as harness:
        results = {title: sweep(harness, title, points)
                   for part, title, points in sweeps(commands, everyone) if part in args.parts}
        if "memory" in args.parts:
            results["memory"] = memory(harness, everyone)
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
