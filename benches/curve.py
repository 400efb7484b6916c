#!/usr/bin/env python3
"""Hold the miss-ratio curve to real caches of half and twice the memory, and print a Markdown table.

Each trace is cache-aside, and goes to three caches batch by batch. The middle one's curve predicts
the other two. The embedded store and memcached, behind the proxy, are each measured so.
MEMCACHED names the memcached. Everything stays on 127.0.0.1.
"""
import argparse
import contextlib
import itertools
import os
import random
import re
import time
import urllib.request
from collections.abc import Iterator

from processes import free_port
from programs import SHUNTLY

from store import BATCH, PROGRAMS, Cache, name

CACHES = ("embedded", "memcached")
TRACES = ("Zipf 0.7", "Zipf 1.0", "Shifting keys", "Scans", "TTLs and deletes")
Item = tuple[bytes, int, int]


def batches(trace: str, keys: int, reads: int) -> Iterator[list[int]]:
    rng = random.Random(1)
    skew = float(trace.split()[1]) if trace.startswith("Zipf") else 0.85
    weights = list(itertools.accumulate(rank**-skew for rank in range(1, keys + 1)))
    scanned = itertools.count(10 * keys)
    for done in range(0, reads, BATCH):
        if trace == "Scans" and done * 20 // reads % 5 == 3:
            yield list(itertools.islice(scanned, BATCH))
        else:
            first = keys * (done * 3 // reads) if trace == "Shifting keys" else 0
            yield [first + rank for rank in rng.choices(range(keys), cum_weights=weights, k=BATCH)]


def item(key: bytes, trace: str) -> Item:
    number = int(key[-10:])
    return key, 300 + number * 7919 % 700, (2, 3600, 0, 0)[number % 4] if trace == "TTLs and deletes" else 0


def surplus(admin: int) -> dict[int, float]:
    """The hits gained less those lost, by mebibytes."""
    with urllib.request.urlopen(f"http://127.0.0.1:{admin}/metrics") as answer:
        series = re.findall(r'shuntly_curve_(\w+)_hits_total\{.*memory_bytes="(\d+)"\} (\d+)', answer.read().decode())
    sums: dict[int, float] = {}
    for kind, memory, total in series:
        sums[int(memory) >> 20] = sums.get(int(memory) >> 20, 0) + int(total) * (1 if kind == "gained" else -1)
    return sums


def at(sums: dict[int, float], mib: int) -> float:
    """The last point stands for all larger sizes."""
    return sums[min(mib, max(sums))]


def let_it_sort(server: Cache) -> None:
    """A thread of memcached keeps the newest items to a fifth of all, and a trace at full speed would outrun it."""
    while True:
        stats = server.ask(b"stats items\r\n", b"END\r\n")
        items, newest = (sum(map(int, re.findall(rb":%s (\d+)" % stat, stats))) for stat in (b"number", b"number_hot"))
        if newest <= items // 5 + 2 * BATCH:
            return
        time.sleep(0.001)


def measure(args: argparse.Namespace, program: str, trace: str) -> list[float]:
    """Hit ratios after the first half: the middle cache's, then predicted and real at half and at twice."""
    admin, sizes = free_port(), (args.mib // 2, args.mib * 2)
    proxy = f"{args.binary} --threads 1 --listen 127.0.0.1:{{port}} --admin "
    with contextlib.ExitStack() as stack:
        servers = []
        if program == "memcached":
            servers.append(Cache(stack, PROGRAMS[program], args.mib))
            port = servers[0].socket.getpeername()[1]
            middle, other = proxy + f"127.0.0.1:{admin} --server 127.0.0.1:{port}", PROGRAMS[program]
        else:
            middle, other = proxy + f"127.0.0.1:{admin} --memory {{mib}}", proxy + "off --memory {mib}"
        caches = [Cache(stack, middle, args.mib), *(Cache(stack, other, mib) for mib in sizes)]
        servers += caches[1:] if servers else []
        missed, before, warm_up = [0, 0, 0], {}, args.reads // BATCH // 2
        for number, batch in enumerate(batches(trace, args.mib * 6000, args.reads)):
            if number == warm_up:
                missed, before = [0, 0, 0], surplus(admin)
            for server in servers:
                let_it_sort(server)
            keys = [name(key) for key in batch]
            for index, cache in enumerate(caches):
                absent = cache.missing(keys)
                missed[index] += len(absent)
                cache.store(item(key, trace) for key in absent)
                if trace == "TTLs and deletes":
                    cache.ask(b"".join(b"md %s q\r\n" % key for key in keys[:3]) + b"mn\r\n", b"MN\r\n")
        after, reads = surplus(admin), args.reads - warm_up * BATCH
    own, *real = (1 - count / reads for count in missed)
    predicted = (own + (at(after, mib) - at(before, mib)) / reads for mib in sizes)
    return [own, *itertools.chain(*zip(predicted, real))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", nargs="?", default=SHUNTLY)
    parser.add_argument("--mib", type=int, choices=(16, 32, 64, 128, 256), default=32, help="of the middle cache")
    parser.add_argument("--reads", type=int, default=800_000, help="in each trace")
    parser.add_argument("--trace", action="append", choices=TRACES, help="repeatable; the default is all")
    parser.add_argument("--cache", action="append", choices=CACHES, help="repeatable; the default is both")
    args = parser.parse_args()
    os.sched_setaffinity(0, {1})
    print(f"| Cache | Trace | Hits at {args.mib} MiB | Half: predicted | Real | Twice: predicted | Real |")
    print("|---" * 7 + "|")
    worst = 0.0
    for program, trace in itertools.product(args.cache or CACHES, args.trace or TRACES):
        ratios = measure(args, program, trace)
        worst = max(worst, abs(ratios[1] - ratios[2]), abs(ratios[3] - ratios[4]))
        print(f"| {program} | {trace} | " + " | ".join(f"{ratio:.1%}" for ratio in ratios) + " |", flush=True)
    print(f"\nThe largest error is {100 * worst:.1f} points.")


if __name__ == "__main__":
    main()
