#!/usr/bin/env python3
"""Measure the disk tier beside memcached's extstore, both with 64 MiB of memory and 1 GiB of disk.

    disk.py capacity   items held, resident memory, bytes written, and what a stop and a kill keep
    disk.py restart    the time to stop and to start with 4 GiB on disk, and with 4 GiB in memory
    disk.py speed      CPU per hit from disk and from memory, and p99 while the disk is written flat out

MEMCACHED names a memcached with extstore, and BEFORE a shuntly to compare memory hits with.
Files go to TMPDIR, which must be on the disk that is to be measured.
"""
import argparse
import contextlib
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from harness import Harness, prepared
from processes import cpu_seconds, free_port, peak_mib, start
from programs import SHUNTLY
from workloads import FANIN, PIPELINE, Workload

FLAGS = "--threads 1 --admin off --listen 127.0.0.1:{port}"
MEMCACHED = os.environ.get("MEMCACHED", "memcached")
EXTSTORE = MEMCACHED + " -u nobody -l 127.0.0.1 -p {port} -t 1 -m 64 -o ext_path={dir}/extstore:1G,ext_item_size=128"
TIER = f"{SHUNTLY} {FLAGS} --memory 64 --dir {{dir}} --disk 1024"
SETS = (2_500_000, 200), (200_000, 4000)
KEY_BYTES = 20
MIB = 1 << 20


def name(number: int) -> bytes:
    return b"key:%016d" % number


class Cache:
    def __init__(self, stack: contextlib.ExitStack, command: str, folder: Path) -> None:
        self.port, self.folder, began = free_port(), folder, time.monotonic()
        self.pid = start(stack, "0", command.format(port=self.port, dir=folder), self.port)
        self.socket = stack.enter_context(socket.create_connection(("127.0.0.1", self.port)))
        self.ask([b"mg first\r\n"])
        self.start_seconds, self.start_cpu = time.monotonic() - began, cpu_seconds(self.pid)

    def ask(self, commands: list[bytes]) -> bytes:
        self.socket.sendall(b"".join(commands) + b"mn\r\n")
        parts = [b""]
        while not b"".join(parts[-4:]).endswith(b"MN\r\n"):
            parts.append(self.socket.recv(MIB) or sys.exit("the cache closed the connection"))
        return b"".join(parts)

    def store(self, numbers: range, size: int, letter: bytes = b"x", pause: float = 0) -> None:
        rest, batch = b" 0 0 %d noreply\r\n%s\r\n" % (size, letter * size), 250_000 // size
        for first in range(0, len(numbers), batch):
            self.ask([b"set " + name(number) + rest for number in numbers[first:first + batch]])
            time.sleep(pause)

    def holding(self, numbers: range, size: int, letter: bytes = b"x") -> int:
        """How many of the keys have this value."""
        value = b"\r\n%s\r\n" % (letter * size)
        batches = (numbers[first:first + 200] for first in range(0, len(numbers), 200))
        return sum(self.ask([b"get %s\r\n" % b" ".join(map(name, batch))]).count(value) for batch in batches)

    def stat(self, field: str) -> int:
        return int(self.ask([b"stats\r\n"]).split(b"STAT %s " % field.encode())[1].split()[0])

    def io(self, field: str) -> int:
        """Bytes to or from the device, as opposed to the page cache."""
        return int(Path(f"/proc/{self.pid}/io").read_text().split(f"\n{field}:")[1].split()[0])

    def end(self, how: signal.Signals) -> float:
        began = time.monotonic()
        self.socket.close()
        os.kill(self.pid, how)
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        return time.monotonic() - began

    def drop_page_cache(self) -> None:
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def running(command: str) -> Iterator[tuple[contextlib.ExitStack, Cache]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        # For memcached's `nobody`.
        Path(folder).chmod(0o777)
        yield stack, Cache(stack, command, Path(folder))


def capacity() -> None:
    for count, size in SETS:
        keys, sample = range(count), range(0, count, 7)
        print(f"{count} values of {size} bytes; shares are of every seventh key")
        with running(EXTSTORE) as (_, cache):
            # It evicts what its background thread has not had time to write.
            cache.store(keys, size, pause=0.004)
            print(f"  extstore holds {cache.holding(sample, size) / len(sample):.1%} in {peak_mib(cache.pid):.0f} MiB")
        with running(TIER) as (stack, cache):
            cache.store(keys, size)
            on_disk = cache.stat("disk_items")
            print(f"  shuntly writes {cache.io('write_bytes') / on_disk / (KEY_BYTES + size):.3f} bytes per byte,"
                  f" and has {cache.stat('hash_bytes') / on_disk:.1f} bytes of both indexes per item on disk")
            print(f"  shuntly holds {cache.holding(sample, size) / len(sample):.1%} in {peak_mib(cache.pid):.0f} MiB")
            stop_seconds = cache.end(signal.SIGTERM)
            cache = Cache(stack, TIER, cache.folder)
            print(f"  after SIGTERM {cache.holding(sample, size) / len(sample):.1%},"
                  f" with {stop_seconds:.2f} s to stop and {cache.start_seconds:.2f} s to start")
        with running(TIER) as (stack, cache):
            cache.store(keys, size)
            changed = range(1, count, 70)
            cache.store(changed, size, b"y")
            cache.end(signal.SIGKILL)
            cache = Cache(stack, TIER, cache.folder)
            print(f"  after SIGKILL {cache.holding(sample, size) / len(sample):.1%},"
                  f" and {cache.holding(changed, size)} stale of {len(changed)} just overwritten", flush=True)


def restart(harness: Harness) -> None:
    for sizes, count in ("--memory 512 --disk 4096", 16_000_000), ("--memory 4096", 16_000_000):
        command = f"{SHUNTLY} {FLAGS} --dir {{dir}} {sizes}"
        with running(command) as (stack, cache):
            harness.run(replace(PIPELINE.fill(), depth=256, value_bytes=200, keys=count), cache.port, 0)
            before, stop_seconds = cache.stat("curr_items"), cache.end(signal.SIGTERM)
            cache = Cache(stack, command, cache.folder)
            began = time.monotonic()
            while "--disk" not in sizes and cache.stat("disk_items"):
                time.sleep(0.05)
            print(f"{sizes}: {before} items of 200 bytes, {stop_seconds:.1f} s to stop,"
                  f" {cache.start_seconds:.2f} s to serve ({cache.start_cpu:.2f} s of CPU),"
                  f" {time.monotonic() - began:.1f} s more to load, {cache.stat('curr_items')} back", flush=True)


def hits(harness: Harness, cache: Cache, workload: Workload, seconds: float) -> dict[str, float]:
    cpu, read = cpu_seconds(cache.pid), cache.io("read_bytes")
    result = json.loads(harness.run(workload, cache.port, seconds))
    if result["errors"] or result["wrong"]:
        sys.exit(f"errors or wrong replies: {result}")
    return {"cpu_us": (cpu_seconds(cache.pid) - cpu) * 1e6 / result["hits"], "p99_us": result["p99_us"],
            "hit_ratio": result["hits"] / result["requests"],
            "device_bytes": (cache.io("read_bytes") - read) / result["hits"]}


def show(title: str, rounds: list[dict[str, float]]) -> None:
    figures = (f"{figure} {statistics.median(row[figure] for row in rounds):.3f}" for figure in rounds[0])
    print(f"{title:44}", *figures, sep="  ", flush=True)


def disk_hits(harness: Harness) -> None:
    for count, size in (500_000, 200), (150_000, 4000):
        reads = Workload(clients=16, depth=8, set_percent=0, value_bytes=size, keys=count)
        # With 64 MiB, shuntly would have half of the small values in memory, and extstore next to none.
        for program, command in ("extstore", EXTSTORE), ("shuntly", TIER.replace("--memory 64", "--memory 16")):
            with running(command) as (_, cache):
                harness.run(replace(reads.fill(), clients=1, depth=2), cache.port, 0)
                cache.drop_page_cache()
                show(f"{size} B, {program}, page cache dropped", [hits(harness, cache, reads, 0.5)])
                for path in cache.folder.iterdir():
                    subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=False)
                show(f"{size} B, {program}, page cache warm", [hits(harness, cache, reads, 1) for _ in range(3)])


def memory_hits(harness: Harness) -> None:
    plain = f" {FLAGS} --memory 64"
    commands = {"before": os.environ.get("BEFORE", str(SHUNTLY)) + plain, "no dir": f"{SHUNTLY}{plain}", "disk": TIER}
    reads = replace(PIPELINE, set_percent=0)
    with contextlib.ExitStack() as stack:
        caches = {title: stack.enter_context(running(command))[1] for title, command in commands.items()}
        for cache in caches.values():
            harness.run(reads.fill(), cache.port, 0)
        rounds = [[hits(harness, cache, reads, 1) for cache in caches.values()] for _ in range(9)]
        for title, figures in zip(caches, zip(*rounds)):
            show(f"memory hits, {title}", list(figures))
        # Both take the same flood of writes, so that what differs is the disk's share.
        for title in "no dir", "disk":
            cache, reads = caches[title], replace(FANIN, set_percent=0)
            show(f"memory hits, {title}, alone", [hits(harness, cache, reads, 1) for _ in range(3)])
            if (writer := os.fork()) == 0:
                os.sched_setaffinity(0, {1})
                cache.store(range(10**9, 10**9 + 10**6), 4000)
                os._exit(0)
            try:
                show(f"memory hits, {title}, under writes", [hits(harness, cache, reads, 1) for _ in range(5)])
            finally:
                os.kill(writer, signal.SIGKILL)
                os.waitpid(writer, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("capacity", "restart", "speed"))
    parser.set_defaults(rounds=1, seconds=1, threads=1)
    args = parser.parse_args()
    with prepared(args) as harness:
        if args.part == "capacity":
            capacity()
        elif args.part == "restart":
            restart(harness)
        else:
            disk_hits(harness)
            memory_hits(harness)


if __name__ == "__main__":
    main()
