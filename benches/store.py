#!/usr/bin/env python3
"""Measure the embedded store beside memcached, over sockets, in one run.

    store.py density   resident bytes per item in a full 64 MiB cache
    store.py empty     resident memory of a 1 GiB cache that holds little
    store.py misses    cache-aside miss ratios at 64 MiB, for all workloads or those named
    store.py big MIB   resident memory, CPU per request and the longest pause in a large store

MEMCACHED names the memcached to compare with.
"""
import contextlib
import itertools
import os
import random
import socket
import sys
import time
from collections.abc import Iterable, Iterator

from processes import cpu_seconds, free_port, peak_mib, resident_mib, start, status_mib
from programs import SHUNTLY

PROGRAMS = {
    "memcached": os.environ.get("MEMCACHED", "memcached") + " -u nobody -l 127.0.0.1 -p {port} -t 1 -m {mib}",
    "shuntly": f"{SHUNTLY} --threads 1 --admin off --listen 127.0.0.1:{{port}} --memory {{mib}}",
}
WORKLOADS = ("plain", "scans", "mixed TTLs", "size shift")
# Bytes of key, bytes of value, and TTL.
SHAPES = ((20, 32, 0), (20, 100, 0), (20, 1000, 0), (20, 100, 3600), (37, 10, 3600), (45, 273, 3600), (61, 4321, 3600))
BATCH = 100
KEYS = 1_000_000
REQUESTS = 3_000_000


class Cache:
    def __init__(self, stack: contextlib.ExitStack, command: str, mib: int) -> None:
        port = free_port()
        self.pid = start(stack, "0", command.format(port=port, mib=mib), port)
        self.socket = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def ask(self, commands: bytes, end: bytes) -> bytes:
        self.socket.sendall(commands)
        reply = b""
        while not reply.endswith(end):
            reply += self.socket.recv(1 << 20) or sys.exit("the cache closed the connection")
        return reply

    def store(self, items: Iterable[tuple[bytes, int, int]]) -> None:
        """Each item is a key, the size of its value and its TTL."""
        sets = (b"set %s 0 %d %d noreply\r\n%s\r\n" % (key, ttl, size, b"x" * size) for key, size, ttl in items)
        self.ask(b"".join(sets) + b"mn\r\n", b"MN\r\n")

    def missing(self, keys: list[bytes]) -> list[bytes]:
        """Asks for presence only, which counts as a read in both programs."""
        replies = self.ask(b"".join(b"mg %s\r\n" % key for key in keys) + b"mn\r\n", b"MN\r\n").split()
        return [key for key, reply in zip(keys, replies) if reply == b"EN"]

    def items(self) -> int:
        return int(self.ask(b"stats\r\n", b"END\r\n").split(b"STAT curr_items ")[1].split()[0])


def name(number: int, length: int = 20) -> bytes:
    return b"user:item:%0*d" % (length - 10, number)


def batches(count: int) -> Iterator[range]:
    return (range(first, first + BATCH) for first in range(0, count, BATCH))


def density() -> None:
    for length, size, ttl in SHAPES:
        cost = {}
        for program, command in PROGRAMS.items():
            with contextlib.ExitStack() as stack:
                cache = Cache(stack, command, 64)
                for batch in batches((96 << 20) // (length + size + 20)):
                    cache.store((name(number, length), size, ttl) for number in batch)
                cost[program] = peak_mib(cache.pid) * 2**20 / cache.items()
        print(f"key {length}, value {size:4}, TTL {ttl:4}: memcached {cost['memcached']:.1f}, "
              f"shuntly {cost['shuntly']:.1f} resident bytes an item; "
              f"{cost['memcached'] / cost['shuntly']:.2f}x the items", flush=True)


def empty() -> None:
    """The rest of what is resident is the code of the program and its libraries."""
    for count, sizes in itertools.product((0, 1000, 100_000), ((100,), range(50, 750))):
        for program, command in PROGRAMS.items():
            with contextlib.ExitStack() as stack:
                cache = Cache(stack, command, 1024)
                for batch in batches(count):
                    cache.store((name(number), sizes[number * 7919 % len(sizes)], 0) for number in batch)
                print(f"{cache.items():6} values of {sizes[0]} to {sizes[-1]} bytes: {program:10}"
                      f"{resident_mib(cache.pid):5.1f} MiB resident, of which "
                      f"{status_mib(cache.pid, 'RssAnon'):.1f} anonymous", flush=True)


def miss_ratios(workload: str) -> dict[str, float]:
    """Both caches get each batch in turn, so that they see the same requests at the same times."""
    rng = random.Random(1)
    weights = list(itertools.accumulate(rank**-0.9 for rank in range(1, KEYS + 1)))
    scanned = itertools.count(2 * KEYS)
    missed = dict.fromkeys(PROGRAMS, 0)
    counted = 0
    with contextlib.ExitStack() as stack:
        caches = {program: Cache(stack, PROGRAMS[program], 64) for program in PROGRAMS}
        for batch in batches(REQUESTS):
            shifted = workload == "size shift" and batch.start >= REQUESTS // 2
            scanning = workload == "scans" and batch.start % 1_000_000 >= 800_000
            ranks = rng.choices(range(KEYS), cum_weights=weights, k=BATCH)
            keys = [name(next(scanned) if scanning else rank + KEYS * shifted) for rank in ranks]
            is_counted = batch.start >= REQUESTS // 3 and not scanning
            counted += BATCH * is_counted
            for program, cache in caches.items():
                absent = cache.missing(keys)
                missed[program] += len(absent) * is_counted
                cache.store(item(key, workload, shifted) for key in absent)
    return {program: count / counted for program, count in missed.items()}


def item(key: bytes, workload: str, shifted: bool) -> tuple[bytes, int, int]:
    number = int(key[-10:])
    size = (50 + number * 7919 % 700) * (4 if shifted else 1)
    return key, size, (3, 10, 3600, 0)[number % 4] if workload == "mixed TTLs" else 0


def misses(workloads: Iterable[str]) -> None:
    for workload in workloads:
        ratio = miss_ratios(workload)
        print(f"{workload:11} memcached {ratio['memcached']:.4f}, shuntly {ratio['shuntly']:.4f}; "
              f"{ratio['shuntly'] / ratio['memcached']:.2f}x the misses", flush=True)


def big(mib: int) -> None:
    count = (mib << 20) * 5 // 4 // 1100
    rng = random.Random(1)
    for program, command in PROGRAMS.items():
        with contextlib.ExitStack() as stack:
            cache = Cache(stack, command, mib)
            longest = 0.0
            for batch in batches(count):
                began = time.perf_counter()
                cache.store((name(number), 1000, 0) for number in batch)
                longest = max(longest, time.perf_counter() - began)
            filled = cpu_seconds(cache.pid)
            for _ in batches(KEYS // 4):
                cache.missing([name(rng.randrange(count // 2, count)) for _ in range(BATCH)])
            read = (cpu_seconds(cache.pid) - filled) / (KEYS // 4)
            print(f"{program:10} resident {peak_mib(cache.pid):.0f} MiB; CPU {filled / count * 1e6:.2f} us a set, "
                  f"{read * 1e6:.2f} us a lookup; slowest batch of {BATCH} sets {longest * 1e3:.1f} ms", flush=True)


def main() -> None:
    os.sched_setaffinity(0, {1})
    match sys.argv[1:]:
        case ["density"]:
            density()
        case ["empty"]:
            empty()
        case ["misses", *chosen] if set(chosen) <= set(WORKLOADS):
            misses(chosen or WORKLOADS)
        case ["big", mib]:
            big(int(mib))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
