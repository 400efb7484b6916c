#!/usr/bin/env python3
"""Measure what sharing missed writes costs, and print it as Markdown tables.

    writes      the rate of writes with one of three servers down, over the healthy rate
    witnesses   what ten proxies ask of each witness, beside the arithmetic, which is then extended

--proxy is as in compare.py, and needs {flags}. Everything stays on 127.0.0.1.
"""
import contextlib
import json
import os
import signal
import socket
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

from harness import Harness, names, options, prepared, start_backends
from processes import free_port, start
from programs import templates
from workloads import Workload

PARTS = ["writes", "witnesses"]
# name: replicas, routes
SHAPES = {
    "`replicas = 2`": (2, "pools.main"),
    "A gutter": (1, "route.failover { pools.main, pools.gutter }"),
}
PLAIN = 1, "pools.main"
PROXIES = 10
KEY_BYTES = 20
WINDOW_SECONDS = 5
TICK_SECONDS = 0.002

# A busy proxy asks for a reading once the last is 200 ms old.
READINGS = 5
# Bytes of each exchange with a witness, both ways, as docs/formats.md lays them out.
NO_BOARD = len("gats 0 shuntly:b1:board\r\nEND\r\n")
BOARD = NO_BOARD + len("VALUE shuntly:b1:board 0 57 1000\r\n\r\n") + 57
NO_DONE = len("gats 604800 shuntly:b1:0123456789abcdef:done\r\nEND\r\n")
HEAD = NO_DONE + len("VALUE shuntly:b1:0123456789abcdef:head 0 19 1000\r\n\r\n") + 19
DECR = len("decr shuntly:b1:0123456789abcdef:head 4294967297\r\n\r\n") + 19
ADD = len("add shuntly:b1:0123456789abcdef:1000 0 604800 30\r\n\r\nSTORED\r\n") + 8
RECORD = 2 + KEY_BYTES


@dataclass(frozen=True)
class Load:
    """On one witness, each second."""
    requests: float
    bytes: float

    def cells(self) -> list[str]:
        return [f"{self.requests:,.0f}", f"{self.bytes / 1000:,.1f}"]


def predicted(proxies: int, missed: float) -> Load:
    """At worst: each missed write is a segment of its own, as when no proxy has two at once."""
    readings = proxies * READINGS
    if not missed:
        return Load(readings, readings * NO_BOARD)
    return Load(3 * readings + 4 * missed,
                readings * (BOARD + HEAD + NO_DONE) + missed * (DECR + NO_DONE + ADD + RECORD + BOARD))


def print_table(heading: list[str], rows: list[list[str]]) -> None:
    for row in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


@contextlib.contextmanager
def fleet(harness: Harness, template: str, shape: tuple[int, str],
          size: int) -> Iterator[tuple[list[int], dict[int, int]]]:
    """Yields the proxies' ports, and the servers' process ids by port. The last server is the gutter."""
    replicas, routes = shape
    with start_backends(4) as backends, contextlib.ExitStack() as stack:
        servers = [f"127.0.0.1:{port}" for port in backends]
        (harness.scratch / "fleet.lua").write_text(f"return {routes}\n")
        config = harness.scratch / "fleet.toml"
        # A notice that is full takes no more writes, which would flatter the figures.
        config.write_text(f'routes = "fleet.lua"\n[pools.main]\nservers = {servers[:3]}\nreplicas = {replicas}\n'
                          "missed_writes = 100_000_000\n"
                          + (f"[pools.gutter]\nservers = {servers[3:]}\n" if "gutter" in routes else ""))
        ports = []
        for _ in range(size):
            ports.append(free_port())
            flags = f"-t {harness.threads} --admin 127.0.0.1:0 -c {config} -l 127.0.0.1:{ports[-1]}"
            start(stack, "0", template.format(flags=flags), ports[-1])
        yield ports, backends


def write_rate(harness: Harness, workload: Workload, port: int) -> float:
    result = json.loads(harness.run(workload, port, harness.seconds))
    if result["errors"]:
        raise SystemExit(f"writes failed: {result}")
    return float(result["requests"] / result["seconds"])


def writes(harness: Harness, template: str) -> list[list[str]]:
    rows = []
    for name, shape in SHAPES.items():
        for clients in (1, 128):
            workload, rounds = Workload(clients=clients, set_percent=100, keys=10_000), []
            for _ in range(harness.rounds):
                with fleet(harness, template, shape, 1) as ([port], backends):
                    harness.run(workload.fill(), port, 0)
                    healthy = write_rate(harness, workload, port)
                    os.kill(next(iter(backends.values())), signal.SIGKILL)
                    harness.run(workload.fill(), port, 0)
                    rounds.append((healthy, write_rate(harness, workload, port)))
            rates = (f"{statistics.median(rates):,.0f}" for rates in zip(*rounds))
            rows.append([name, str(clients), *rates, f"{statistics.median(down / up for up, down in rounds):.0%}"])
    print_table(["Pool", "Clients", "Healthy, writes/s", "One server down", "Share"], rows)
    return rows


class Connection:
    def __init__(self, stack: contextlib.ExitStack, port: int) -> None:
        self.socket = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=20))
        self.replies = stack.enter_context(self.socket.makefile("rb"))

    def ask(self, command: str) -> bytes:
        self.socket.sendall(f"{command}\r\n".encode())
        return self.replies.readline()

    def totals(self) -> Load:
        """Of a memcached: the commands that only the fleet sends here, and all bytes."""
        stats, line = {}, self.ask("stats")
        while line != b"END\r\n":
            _, name, value = line.decode().split(maxsplit=2)
            stats[name], line = value, self.replies.readline()
        return Load(sum(int(stats[name]) for name in ("cmd_touch", "cmd_set", "decr_hits", "decr_misses")),
                    int(stats["bytes_read"]) + int(stats["bytes_written"]))


def keys_of(stack: contextlib.ExitStack, proxy: Connection, server: int) -> list[str]:
    """Some keys that belong on the server, and are not there."""
    direct, keys = Connection(stack, server), [f"{number:0{KEY_BYTES}}" for number in range(600)]
    for key in keys:
        proxy.ask(f"set {key} 0 0 1\r\nx")
    return [key for key in keys if direct.ask(f"delete {key}") == b"DELETED\r\n"]


def observe(proxies: list[Connection], witness: Connection, turns: list[list[str]],
            seconds: float) -> tuple[Load, float]:
    """Sends each turn's commands through the next proxy. Returns the witness's load, and the rate of turns."""
    # Asking for the figures is counted in them, so it is done twice and taken off.
    first, before, began, sent = witness.totals(), witness.totals(), time.monotonic(), 0
    while (elapsed := time.monotonic() - began) < seconds:
        for command in turns[sent % len(turns)]:
            proxies[sent % len(proxies)].ask(command)
        sent += 1
        time.sleep(max(0, sent * TICK_SECONDS - elapsed))
    after = witness.totals()
    moved = after.bytes - before.bytes - (before.bytes - first.bytes)
    return Load((after.requests - before.requests) / elapsed, moved / elapsed), sent / elapsed


def witnesses(harness: Harness, template: str) -> list[list[str]]:
    """Clients use no key of the second server, so all that it is asked is the fleet's doing."""
    with fleet(harness, template, PLAIN, PROXIES) as (ports, backends), contextlib.ExitStack() as stack:
        first, second, third, _ = backends
        proxies, witness = [Connection(stack, port) for port in ports], Connection(stack, second)
        missing = keys_of(stack, proxies[0], first)
        # These come last and so miss, which takes one line to say.
        gets = [[f"get {key}"] for key in keys_of(stack, proxies[0], third)]
        deletes = [[*get, f"delete {key}"] for get, key in zip(gets, missing)]
        observe(proxies, witness, gets, 1)
        healthy, _ = observe(proxies, witness, gets, WINDOW_SECONDS)
        os.kill(backends[first], signal.SIGKILL)
        observe(proxies, witness, deletes, 1)
        outage, missed = observe(proxies, witness, deletes, WINDOW_SECONDS)
    rows = [[str(PROXIES), f"{rate:,.0f}", *predicted(PROXIES, rate).cells(), *load.cells()]
            for rate, load in ((0, healthy), (missed, outage))]
    rows += [[f"{size:,}", f"{rate:,}", *predicted(size, rate).cells(), "", ""]
             for rate in (0, 10_000) for size in (10, 200, 5_000)]
    print_table(["Proxies", "Missed writes/s", "Requests/s on each witness", "kB/s", "Measured requests/s", "kB/s"],
                rows)
    return rows


def main() -> None:
    parser = options(__doc__, seconds=1)
    parser.add_argument("--parts", type=names(PARTS), default=PARTS, help=",".join(PARTS))
    args, results = parser.parse_args(), {}
    with prepared(args) as harness:
        for name, template in templates(args.proxy).items():
            print(f"{name}\n")
            results[name] = {part.__name__: part(harness, template)
                             for part in (writes, witnesses) if part.__name__ in args.parts}
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
