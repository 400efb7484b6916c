"""Stress cases that try to make the bystander wait."""
import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from stage import ROUTES, Case, Client, Stage

Load = Callable[[Stage], Awaitable[None]]

MEGABYTE = 1_000_000
LARGE_KEYS = [f"n0:{number}" for number in range(50)]
ITEMS = 2_000_000
PREFIXES = 50_000


def get(keys: list[str]) -> bytes:
    return f"get {' '.join(keys)}\r\n".encode()


async def repeat(stage: Stage, client: Client, command: bytes) -> None:
    """Takes replies as cheaply as it can, so that the proxy is what is busy."""
    while not client.reader.at_eof():
        client.writer.write(command)
        tail = b""
        while not (tail.endswith(b"END\r\n") or (b"ERROR" in tail and tail.endswith(b"\r\n"))):
            tail = tail[-100:] + (await client.reader.read(1 << 20) or b"ERROR\r\n")[-100:]
        stage.count("failed" if b"ERROR" in tail else "served")


def crowd(clients: int, keys: int, pause: float = 0, is_stored: bool = False) -> Load:
    """Clients that all begin at once, and ask for their keys again and again."""
    async def load(stage: Stage) -> None:
        names = [f"n{number % 4}:{number}" for number in range(keys * 16)]
        if is_stored:
            await stage.store(names, 100)
        async with contextlib.AsyncExitStack() as stack:
            connected = [await stack.enter_async_context(stage.client()) for _ in range(clients)]
            asking = (repeat(stage, client, get(names[index % 16::16])) for index, client in enumerate(connected))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(stage.pause(pause), *asking), pause + stage.seconds)
    return load


async def connect(stack: contextlib.ExitStack, stage: Stage, command: bytes) -> socket.socket:
    """A client that reads only when it is told to."""
    stream = stack.enter_context(socket.socket())
    stream.setblocking(False)
    await asyncio.get_running_loop().sock_connect(stream, ("127.0.0.1", stage.port))
    stream.send(command)
    return stream


async def never_read(stage: Stage, misses: int = 0) -> None:
    """Each client first earns trust with so many small replies."""
    await stage.store(LARGE_KEYS, MEGABYTE)
    before = stage.metric("shuntly_server_bytes_total")
    with contextlib.ExitStack() as stack:
        streams = [await connect(stack, stage, get(["absent"] * misses) if misses else b"") for _ in range(300)]
        for stream in streams if misses else []:
            await asyncio.get_running_loop().sock_recv(stream, 100)
        for stream in streams:
            stream.send(get(LARGE_KEYS))
        await asyncio.sleep(2 * stage.seconds)
        stage.figures["fetched_mib"] = (stage.metric("shuntly_server_bytes_total") - before) / 2**20


async def read_slowly(stage: Stage) -> None:
    """20 clients each take 450 kB a second, for long enough to be judged."""
    await stage.store(LARGE_KEYS, MEGABYTE)
    with contextlib.ExitStack() as stack:
        streams = [await connect(stack, stage, get(LARGE_KEYS)) for _ in range(20)]
        for _ in range(round(40 * stage.seconds)):
            await asyncio.sleep(0.1)
            for stream in streams:
                with contextlib.suppress(OSError):
                    stream.recv(45_000)
        stage.figures["closed"] = stage.metric("shuntly_evicted_connections_total")


async def dump(stage: Stage) -> None:
    async with stage.client() as client:
        for first in range(0, ITEMS, 10_000):
            sets = (b"set %d 0 0 1 noreply\r\n1\r\n" % key for key in range(first, first + 10_000))
            await client.ask(b"".join(sets) + b"mn\r\n")
        client.writer.write(b"lru_crawler metadump all\r\n")
        tail, stage.figures["listed"] = b"", -1
        while not tail.endswith(b"END\r\n"):
            lines = await client.reader.read(1 << 20) or b"END\r\n"
            tail, stage.figures["listed"] = tail[-5:] + lines[-5:], stage.figures["listed"] + lines.count(b"\n")


async def reload(stage: Stage) -> None:
    began = time.monotonic()
    for count in (1, 2):
        os.kill(stage.pid, signal.SIGHUP)
        while stage.metric("shuntly_reloads_total") < count:
            if time.monotonic() > began + 60:
                raise SystemExit("the config was not reloaded")
            await asyncio.sleep(0.5)
    # The old routes are freed afterwards.
    await asyncio.sleep(stage.seconds)


def functions(body: str, setup: str = "") -> dict[str, str]:
    """Each kind of function, running `body` for every key but the bystander's."""
    function = f'function(req) if req.key ~= "calm" then {body} end return pools.main end'
    routes = {kind: f"route.{kind}({function})" for kind in ("select", "custom")}
    routes["failover"] = f"route.failover {{ {routes['select']}, {routes['custom']} }}"
    return {name: f"(function() {setup} return {route} end)()" for name, route in routes.items()}


def also_shared(case: Case) -> list[Case]:
    return [case, replace(case, name=f"{case.name}-shared", is_shared=True)]


SELECT = "route.select(function(req) return pools.main end)"
STORE = '[pools.store]\nembedded = { memory = "256MiB" }'
ALL = ROUTES | {"select": SELECT}
LOOP = functions("while true do end")
BIG = 'local big = ("\\0"):rep(1e6)'
LINES = "".join(f'routes["p{number}:"] = route.failover {{ pools.main, pools.other }}\n' for number in range(PREFIXES))
LARGE_CONFIGS = {
    "prefix": f"(function() local routes = {{}}\n{LINES} return route.prefix(routes, pools.main) end)()",
    "select": """(function() local homes = {}
        for number = 1, 300000 do homes["p" .. number] = { pools.main } end
        return route.select(function(req) return (homes[req.key] or homes.p1)[1] end) end)()""",
}

CASES = [
    Case("crowd", crowd(1000, 64, pause=0.3, is_stored=True), ALL, settings=""),
    Case("crowd-shared", crowd(1000, 64, is_stored=True), ALL, settings="", is_shared=True),
    *also_shared(Case("loop", crowd(1, 200), LOOP, settings="")),
    *also_shared(Case("loops", crowd(50, 4), LOOP, settings="")),
    Case("busy", crowd(100, 64), functions("for _ = 1, 1e5 do end"), settings=""),
    Case("quote", crowd(1, 200), functions('while true do local _ = ("%q"):format(big) end', BIG), settings=""),
    Case("compare", crowd(1, 200), functions("while true do local _ = big < big end", BIG), settings=""),
    Case("litter", crowd(1, 200), functions("local t = {} while true do t = { t } end"), settings=""),
    Case("hoard", crowd(1, 200), functions("while true do kept = { kept } end", "local kept"), settings=""),
    *also_shared(Case("deaf", never_read, ALL, settings="")),
    *also_shared(Case("turncoat", partial(never_read, misses=200), {"pool": "pools.main"}, settings="")),
    Case("slow", read_slowly, ALL),
    Case("dump", dump, {"store": "pools.store"}, settings=STORE),
    Case("reload", reload, LARGE_CONFIGS, settings=""),
]
