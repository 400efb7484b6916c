#!/usr/bin/env python3
"""Measure what restarts and replacements of servers keep, and what a refill costs. It prints Markdown tables.

    restarts   three servers with two copies of each key are killed and restarted in turn, seven seconds apart
    replace    one of three servers is replaced under warm_for, and stopped twelve seconds later
    million    one of two servers is refilled with a million items, beside clients that are timed

The first two have two proxies, light traffic on other keys, and 6,000 keys that nobody reads until the end.
--proxy is as in compare.py, and needs {flags}. Everything stays on 127.0.0.1.
"""
import contextlib
import json
import socket
import statistics
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass

from fleet import print_table
from harness import Harness, names, options, prepared
from processes import cpu_seconds, free_port, peak_mib, resident_mib, start
from programs import memcached, templates
from workloads import Workload

PARTS = ["restarts", "replace", "million"]
UNREAD = 6000
KEY_BYTES = 20
# With its key, the least that an item counts for against refill_rate.
VALUE_BYTES = 512 - KEY_BYTES
LONGEST_REFILL = 600


class Server:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.port, self.life = free_port(), stack.enter_context(contextlib.ExitStack())
        self.restart()

    def restart(self) -> None:
        self.life.close()
        start(self.life, "1", memcached(self.port), self.port)


@dataclass(frozen=True)
class Proxy:
    pid: int
    port: int
    admin: int

    def is_safe(self) -> bool:
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"http://127.0.0.1:{self.admin}/safe-to-restart"):
                return True
        except urllib.error.HTTPError:
            return False


def configure(harness: Harness, servers: list[Server], settings: str) -> None:
    """Running proxies reload by themselves."""
    draft = harness.scratch / "refill.new"
    draft.write_text(f"[pools.main]\nservers = {[f'127.0.0.1:{it.port}' for it in servers]}\n{settings}\n")
    draft.rename(harness.scratch / "refill.toml")


def start_proxy(stack: contextlib.ExitStack, harness: Harness, template: str) -> Proxy:
    port, admin = free_port(), free_port()
    flags = f"-t {harness.threads} --admin 127.0.0.1:{admin} -c {harness.scratch}/refill.toml -l 127.0.0.1:{port}"
    # The refill has a thread of its own, so the proxy gets both CPUs.
    return Proxy(start(stack, "0,1", template.format(flags=flags), port), port, admin)


def exchange(port: int, commands: str) -> list[bytes]:
    """The lines of the replies."""
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as replies:
        connection.sendall(f"{commands}mn\r\n".encode())
        return list(iter(replies.readline, b"MN\r\n"))


def ask_unread(proxy: Proxy, command: str) -> int:
    """Sends the command for each key that nobody else reads, and counts the successes."""
    batches = (range(first, first + 500) for first in range(0, UNREAD, 500))
    return sum(exchange(proxy.port, "".join(command.format(f"unread:{it}") for it in batch)).count(b"HD\r\n")
               for batch in batches)


@contextlib.contextmanager
def light_traffic(proxies: list[Proxy]) -> Iterator[None]:
    ended = threading.Event()

    def work() -> None:
        turn = 0
        while not ended.wait(0.05):
            turn += 1
            for proxy in proxies:
                exchange(proxy.port, f"set other:{turn % 50} 0 0 1\r\nx\r\nget other:{turn % 47}\r\n")

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def kept(harness: Harness, template: str, part: str) -> list[str]:
    """Nobody asks whether it is safe, since that alone would begin a refill."""
    settings = "replicas = 2" if part == "restarts" else 'warm_for = "10m"'
    with contextlib.ExitStack() as stack:
        servers = [Server(stack) for _ in range(4)]
        configure(harness, servers[:3], settings)
        proxies = [start_proxy(stack, harness, template) for _ in range(2)]
        if ask_unread(proxies[0], "ms {} 1 T3600\r\nx\r\n") != UNREAD:
            raise SystemExit("the keys were not stored")
        with light_traffic(proxies):
            time.sleep(1)
            if part == "restarts":
                for server in servers[:3]:
                    server.restart()
                    time.sleep(7)
            else:
                configure(harness, servers[1:], settings)
                time.sleep(12)
                servers[0].life.close()
            found = ask_unread(proxies[1], "mg {}\r\n")
    return [part, f"{found:,} of {UNREAD:,}", f"{found / UNREAD:.2%}"]


def items_on(server: Server) -> int:
    return next(int(line.split()[2]) for line in exchange(server.port, "stats\r\n") if b" curr_items " in line)


def million(harness: Harness, template: str, items: int, rate: str, clients: int) -> list[list[str]]:
    live = Workload(clients=clients, value_bytes=VALUE_BYTES, keys=min(items, 1000))

    def p99() -> float:
        result = json.loads(harness.run(live, proxy.port, harness.seconds))
        if result["errors"] or result["misses"] or result["wrong"]:
            raise SystemExit(f"the live client had errors, misses or wrong replies: {result}")
        return float(result["p99_us"])

    with contextlib.ExitStack() as stack:
        servers = [Server(stack) for _ in range(2)]
        configure(harness, servers, f'replicas = 2\nrefill_rate = "{rate}"')
        proxy = start_proxy(stack, harness, template)
        harness.run(Workload(clients=1, value_bytes=VALUE_BYTES, keys=items).fill(), proxy.port, 0)
        cpu = cpu_seconds(proxy.pid)
        before = [p99() for _ in range(harness.rounds)]
        live_cpu = (cpu_seconds(proxy.pid) - cpu) / (harness.rounds * harness.seconds)
        memory, cpu = resident_mib(proxy.pid), cpu_seconds(proxy.pid)
        servers[0].restart()
        began, during = time.monotonic(), [p99()]
        while not proxy.is_safe():
            if time.monotonic() > began + LONGEST_REFILL:
                raise SystemExit("the refill does not end")
            during.append(p99())
        seconds, copied = time.monotonic() - began, items_on(servers[0])
        cpu = (cpu_seconds(proxy.pid) - cpu) / seconds
        peak = peak_mib(proxy.pid)
    usual = statistics.median(before)
    return [
        ["Items on the refilled server", f"{copied:,}"],
        ["From the restart until it is safe", f"{seconds:.1f} s"],
        [f"Rate, with `refill_rate` at {rate}",
         f"{copied * (KEY_BYTES + VALUE_BYTES) / seconds / 2**20:.1f} MiB/s, {copied / seconds:,.0f} items/s"],
        ["The proxy's memory: before, and its peak", f"{memory:.1f} MiB, {peak:.1f} MiB"],
        ["The proxy's CPUs: before, and during", f"{live_cpu:.2f}, {cpu:.2f}"],
        ["Live p99 before", f"{usual:,.0f} us"],
        *([f"Live p99 during, in the {name} window", f"{it:,.0f} us, {it / usual:.2f} times"]
          for name, it in (("median", statistics.median(during)), ("worst", max(during)))),
    ]


def main() -> None:
    parser = options(__doc__, seconds=1)
    parser.add_argument("--parts", type=names(PARTS), default=PARTS, help=",".join(PARTS))
    parser.add_argument("--items", type=int, default=1_000_000, help="for the part million")
    parser.add_argument("--rate", default="20MiB", help="refill_rate for the part million")
    parser.add_argument("--clients", type=int, default=1, help="that are timed in the part million")
    args, results = parser.parse_args(), {}
    with prepared(args) as harness:
        for name, template in templates(args.proxy).items():
            print(f"{name}\n")
            if losses := [kept(harness, template, part) for part in PARTS[:2] if part in args.parts]:
                print_table(["Case", "Keys kept", "Share"], losses)
            costs = million(harness, template, args.items, args.rate, args.clients) if "million" in args.parts else []
            if costs:
                print_table(["Figure", "Value"], costs)
            results[name] = {"kept": losses, "million": costs}
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
