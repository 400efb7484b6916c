#!/usr/bin/env python3
"""Make one of three servers answer late under `replicas = 2`, and print what clients notice.

Requests leave at a fixed rate through two proxies, each on a connection of its own, so one that waits
holds up no other. Every server is behind a relay, and the first one's delays what it is sent. The
phases are healthy, slow (counted from 3 s in) and recovered, after which every key is read.

--proxy is as in compare.py, and needs {flags}. Everything stays on 127.0.0.1.
"""
import argparse
import asyncio
import contextlib
import json
import random
import shlex
import sys
import time
import urllib.request
from dataclasses import dataclass, field
from functools import partial

from fleet import print_table
from harness import Harness, options, prepared, start_backends
from processes import free_port, start
from programs import templates

PROXIES = 2
ONSET_SECONDS = 3
RECOVERY_SECONDS = 5
PROMISED_SECONDS = 1
MOST_CONNECTIONS = 400

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def relay(port: int, upstream: int, control: int) -> None:
    """Passes connections on. A line with a number of seconds on `control` sets the requests' delay."""
    delay, loop = 0.0, asyncio.get_running_loop()

    async def pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter, is_delayed: bool) -> None:
        due = 0.0
        with contextlib.closing(sink), contextlib.suppress(OSError):
            while block := await source.read(1 << 16):
                # Never before the block ahead of it.
                if is_delayed and (delay or loop.time() < due + 0.01):
                    due = max(due + 1e-6, loop.time() + delay) if delay else due + 1e-6
                    loop.call_at(due, sink.write, block)
                else:
                    sink.write(block)

    async def serve(requests: asyncio.StreamReader, replies: asyncio.StreamWriter) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", upstream)
        await asyncio.gather(pump(requests, writer, True), pump(reader, replies, False))

    async def obey(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal delay
        delay = float(await reader.readline())
        writer.close()

    await asyncio.start_server(obey, "127.0.0.1", control)
    await (await asyncio.start_server(serve, "127.0.0.1", port)).serve_forever()


@dataclass
class Clients:
    """Each value is the number of its write, so a read can tell whether it is stale."""
    ports: list[int]
    keys: int
    idle: dict[int, list[Streams]] = field(default_factory=dict)
    # For each key, its acknowledged writes: number, proxy and time.
    written: dict[int, list[tuple[int, int, float]]] = field(default_factory=dict)
    writing: set[int] = field(default_factory=set)
    writes: int = 0
    stale: int = 0
    room: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MOST_CONNECTIONS))

    async def ask(self, port: int, command: str, end: bytes) -> bytes:
        async with self.room:
            idle = self.idle.setdefault(port, [])
            reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
            writer.write(f"{command}\r\n".encode())
            reply = await reader.readuntil(end)
            idle.append((reader, writer))
            return reply

    async def store(self, port: int, key: int) -> None:
        self.writes += 1
        number = self.writes
        self.writing.add(key)
        if (reply := await self.ask(port, f"set key:{key} 0 0 100\r\n{number:0100}", b"\n")) != b"STORED\r\n":
            raise SystemExit(f"a write failed: {reply!r}")
        self.writing.remove(key)
        self.written.setdefault(key, []).append((number, port, time.monotonic()))

    async def hits(self, port: int, key: int) -> bool:
        promised = time.monotonic() - PROMISED_SECONDS
        least = max(number for number, by, at in self.written[key] if by == port or at < promised or number == key + 1)
        lines = (await self.ask(port, f"get key:{key}", b"END\r\n")).split(b"\r\n")
        is_hit = lines[0] != b"END"
        self.stale += is_hit and int(lines[1]) < least
        return is_hit

    async def work(self, args: argparse.Namespace, seconds: float) -> dict[str, list[float]]:
        """Returns the seconds that each get and each set took."""
        took: dict[str, list[float]] = {"get": [], "set": []}

        async def one(port: int, key: int) -> None:
            # Writes that overlap have no order to hold a read to.
            is_set = random.random() < args.set_percent / 100 and key not in self.writing
            began = time.monotonic()
            await (self.store if is_set else self.hits)(port, key)
            took["set" if is_set else "get"].append(time.monotonic() - began)

        began = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for number in range(int(seconds * args.rate)):
                await asyncio.sleep(began + number / args.rate - time.monotonic())
                tasks.create_task(one(random.choice(self.ports), random.randrange(self.keys)))
        return took


def total(admins: list[int], name: str) -> float:
    lines: list[str] = []
    for admin in admins:
        with urllib.request.urlopen(f"http://127.0.0.1:{admin}/metrics") as page:
            lines += page.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def p99_ms(seconds: list[float]) -> str:
    return f"{sorted(seconds)[len(seconds) * 99 // 100] * 1000:.2f}"


async def commands(backends: list[int], clients: Clients) -> int:
    """All that the servers have been asked, by clients and by the fleet."""
    counted = {b"cmd_get", b"cmd_set", b"cmd_touch", b"delete_hits", b"delete_misses", b"decr_hits"}
    pages = [await clients.ask(port, "stats", b"END\r\n") for port in backends]
    rows = (line.split() for page in pages for line in page.splitlines()[:-1])
    return sum(int(row[2]) for row in rows if row[1] in counted)


async def play(args: argparse.Namespace, clients: Clients, admins: list[int], backends: list[int],
               control: int) -> tuple[list[list[str]], str]:
    async def delay(seconds: float) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", control)
        writer.write(f"{seconds}\n".encode())
        await reader.read()
        writer.close()

    async def phase(name: str) -> list[str]:
        count = partial(total, admins)
        before = count("shuntly_hedges_total"), await commands(backends, clients)
        took = await clients.work(args, args.seconds)
        gets, sets = took["get"], took["set"]
        needed = len(gets) + 2 * len(sets)
        hedges, asked = count("shuntly_hedges_total") - before[0], await commands(backends, clients) - before[1]
        waited = (sum(one >= args.late / 2000 for one in all_) / len(all_) for all_ in (gets, sets))
        return [name, *(f"{share:.2%}" for share in waited), p99_ms(gets), p99_ms(sets), p99_ms(gets + sets),
                f"{hedges / needed:.1%}", f"{asked / needed - 1:.1%}"]

    for key in range(clients.keys):
        await clients.store(clients.ports[0], key)
    await clients.work(args, PROMISED_SECONDS)
    rows = [await phase("Healthy")]
    await delay(args.late / 1000)
    await clients.work(args, ONSET_SECONDS)
    rows.append(await phase(f"One {args.late:g} ms late"))
    await delay(0)
    await clients.work(args, RECOVERY_SECONDS)
    await asyncio.sleep(PROMISED_SECONDS)
    hits = [await clients.hits(port, key) for port in clients.ports for key in range(clients.keys)]
    return rows, (f"After recovery: {sum(hits) / len(hits):.2%} of keys hit, with "
                  f"{total(admins, 'shuntly_server_slow'):.0f} servers slow. Stale reads in all: {clients.stale}.")


def measure(harness: Harness, template: str, args: argparse.Namespace) -> list[list[str]]:
    with start_backends(3) as backends, contextlib.ExitStack() as stack:
        servers, controls, ports, admins = [], [], [], []
        for backend in backends:
            port, control = free_port(), free_port()
            start(stack, "1", shlex.join([sys.executable, __file__, "--relay", *map(str, (port, backend, control))]), port)
            servers.append(f"127.0.0.1:{port}")
            controls.append(control)
        config = harness.scratch / "slow.toml"
        config.write_text(f"[pools.main]\nservers = {servers}\nreplicas = 2\n{args.setting}\n")
        for _ in range(PROXIES):
            ports.append(free_port())
            admins.append(free_port())
            flags = f"-t {harness.threads} --admin 127.0.0.1:{admins[-1]} -c {config} -l 127.0.0.1:{ports[-1]}"
            start(stack, "0", template.format(flags=flags), ports[-1])
        rows, ending = asyncio.run(play(args, Clients(ports, args.keys), admins, list(backends), controls[0]))
    print_table(["Servers", "Gets that wait", "Sets that wait", "p99 of gets, ms", "Of sets", "Of all", "Hedges",
                 "All extra requests"], rows)
    print(f"{ending}\n")
    return [*rows, [ending]]


def main() -> None:
    parser = options(__doc__, seconds=10)
    parser.add_argument("--late", type=float, default=100, metavar="MS", help="a request waits if it takes half of this")
    parser.add_argument("--rate", type=float, default=1000, help="requests a second")
    parser.add_argument("--set-percent", type=float, default=10)
    parser.add_argument("--keys", type=int, default=3000)
    parser.add_argument("--setting", default="", metavar="TOML", help="a further line for the pool, such as hedge = 'off'")
    parser.add_argument("--relay", type=int, nargs=3, help=argparse.SUPPRESS)
    args, results = parser.parse_args(), {}
    if args.relay:
        asyncio.run(relay(*args.relay))
    with prepared(args) as harness:
        for name, template in templates(args.proxy).items():
            print(f"{name}\n")
            results[name] = measure(harness, template, args)
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
