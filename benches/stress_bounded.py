"""Stress cases that try to make the proxy hold too much."""
import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Awaitable, Callable

from processes import resident_mib
from stage import ROUTES, Case, Client, Stage, set_command

CLIENTS = 200
LARGE = 500_000
KEYS = [f"n{number % 4}:{number}" for number in range(16)]
PREFIXES = 10_000


def past_a_slow_server(size: int, commands: Callable[[int, bytes], list[bytes]],
                       clients: int = CLIENTS) -> Callable[[Stage], Awaitable[None]]:
    """Each client pipelines its commands and takes the replies, while `main` is stopped most of the time."""
    async def load(stage: Stage) -> None:
        await stage.store(KEYS, size)
        value = b"x" * size
        stage.figures |= {"served": 0, "failed": 0}

        async def move(number: int, client: Client, end: float) -> None:
            batch = commands(number, value)
            try:
                while True:
                    client.writer.write(b"".join(batch))
                    for _ in batch:
                        stage.count("served" if await client.reply() else "failed")
                    if time.monotonic() >= end:
                        break
            except (OSError, asyncio.IncompleteReadError):
                stage.count("closed")

        async with contextlib.AsyncExitStack() as stack:
            crowd = [await stack.enter_async_context(stage.client()) for _ in range(clients)]
            end = time.monotonic() + stage.seconds
            moving = asyncio.gather(*(move(number, client, end) for number, client in enumerate(crowd)))
            while time.monotonic() < end:
                await stage.pause(0.3)
                await asyncio.sleep(0.1)
            await moving
    return load


def get(number: int, count: int) -> bytes:
    return f"get {' '.join(KEYS[(number + index) % len(KEYS)] for index in range(count))}\r\n".encode()


def large(number: int, value: bytes) -> list[bytes]:
    """A third of the clients write, a third read, and a third do both."""
    write = set_command(KEYS[number % len(KEYS)], value)
    return [[write] * 2, [get(number, 2)], [write, get(number + 1, 1)]][number % 3]


def wide(number: int, value: bytes) -> list[bytes]:
    """So many small requests that their bookkeeping outweighs their values."""
    return [get(number, 128)] if number % 2 else [set_command(f"n0:{number}.{index}", value) for index in range(128)]


def unanswered(number: int, value: bytes) -> list[bytes]:
    """Writes with `noreply`, of values that are copied on their way, and then a read of several."""
    writes = (set_command(f"n0:{number}.{index}", value).replace(b"\r\n", b" noreply\r\n", 1) for index in range(32))
    return [b"".join(writes) + get(number, 32)]


async def never_reads(stage: Stage) -> None:
    await stage.store(KEYS, LARGE)
    async with stage.client() as client:
        client.writer.transport.pause_reading()  # type: ignore[attr-defined]
        client.writer.write(get(0, 1) * 1000)
        # The gauge is exact once the worker has tidied up, which it does each second.
        await asyncio.sleep(1.2)
        stage.figures["held_mib"] = stage.metric("shuntly_buffer_bytes") / 2**20


async def misses_writes(stage: Stage) -> None:
    os.kill(next(iter(stage.servers.values())), signal.SIGKILL)

    async def write(numbers: range) -> None:
        async with stage.client() as client:
            for first in numbers[::100]:
                client.writer.write(b"".join(set_command(f"{first + index:020}", b"1") for index in range(100)))
                for _ in range(100):
                    await client.reply()

    async def measure(first: int, each: int) -> tuple[float, float]:
        await asyncio.gather(*(write(range(first + each * it, first + each * (it + 1))) for it in range(20)))
        await asyncio.sleep(2)
        return resident_mib(stage.pid) * 2**20, stage.metric("shuntly_server_owed_keys")

    before, after = await measure(0, 100), await measure(10**6, 4000)
    stage.figures["bytes_per_key"] = (after[0] - before[0]) / (after[1] - before[1])


async def scrapes(stage: Stage) -> None:
    async with stage.client() as client:
        for first in range(0, PREFIXES, 100):
            await client.ask(f"get {' '.join(f'p{first + index}:' for index in range(100))}\r\n".encode())
    with contextlib.suppress(OSError):
        stage.figures["metrics_kib"] = len(stage.page("/metrics")) / 1024


def some(*names: str) -> dict[str, str]:
    return {name: ROUTES[name] for name in names}


MANY_PREFIXES = f"""route.prefix((function()
    local routes = {{}}
    for number = 0, {PREFIXES - 1} do routes["p" .. number .. ":"] = pools.main end
    return routes
end)(), pools.main)"""

CASES = [
    Case("large", past_a_slow_server(LARGE, large), ROUTES),
    Case("wide", past_a_slow_server(100, wide), ROUTES),
    Case("noreply", past_a_slow_server(10_000, unanswered), ROUTES),
    Case("thousands", past_a_slow_server(30_000, large, 10 * CLIENTS), some("pool", "near", "custom", "stack")),
    Case("unread", never_reads, some("pool", "near", "chunk", "custom", "stack"), settings=""),
    Case("missed", misses_writes, some("pool", "failover", "replicas", "stack"), pool_settings="missed_writes = 1000000"),
    Case("prefixes", scrapes, {"prefix": MANY_PREFIXES}),
]
