"""What a stress case plays on: a proxy with one route, its servers, clients, and a bystander."""
import asyncio
import contextlib
import multiprocessing
import os
import shlex
import signal
import socket
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from harness import Figures, start_backends
from processes import free_port, peak_mib, resident_mib, start

BUFFER_MIB = 16
NEAR_MIB = 8
STAMPS_MIB = 8
STACK = """route.digest { route.near { route.namespace { route.lease {
    route.chunk { route.failover { pools.main, pools.other } }, refresh = "5s" } }, cache = pools.near } }"""

# `main` and `other` have a server each, and `both` and `hedged` have a copy on each of the two.
ROUTES = {
    "pool": "pools.main",
    "failover": "route.failover { pools.main, pools.other }",
    "replicate": "route.replicate { pools.main, pools.other, repair = true }",
    "replicas": "pools.both",
    "hedged": "pools.hedged",
    "broadcast": "route.broadcast { pools.other, pools.main }",
    "shadow": "route.shadow { pools.other, pools.main, percent = 100 }",
    "warm": "route.warm { pools.other, from = pools.main }",
    "lease": "route.lease { pools.main }",
    "near": "route.near { pools.main, cache = pools.near }",
    "namespace": "route.namespace { pools.main }",
    "chunk": 'route.chunk { pools.main, size = "128KiB", max = "4MiB" }',
    "custom": "route.custom(function(req) return pools.main:send(req) end)",
    "stack": STACK.replace("pools.other } }", 'pools.other }, max = "4MiB" }'),
}


def store_mib(route: str) -> int:
    """The embedded stores that the route can fill."""
    return NEAR_MIB * ("pools.near" in route) + STAMPS_MIB * ("route.namespace" in route)


@dataclass
class Client:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def reply(self) -> bool:
        """Takes the reply to one classic command. Returns whether it was anything but an error."""
        while (line := await self.reader.readline()).startswith(b"VALUE "):
            await self.reader.readexactly(int(line.split()[3]) + 2)
        if not line:
            raise ConnectionResetError
        return b"ERROR" not in line

    async def ask(self, command: bytes) -> bool:
        self.writer.write(command)
        return await self.reply()


def set_command(key: str, value: bytes, verb: str = "set") -> bytes:
    return b"%s %s 0 0 %d\r\n%s\r\n" % (verb.encode(), key.encode(), len(value), value)


@dataclass
class Stage:
    pid: int
    port: int
    admin: int
    config: Path
    servers: dict[int, int]
    """The process ids of the servers of `main` and `other`, by port."""
    seconds: float
    """How long a case keeps up its load."""
    figures: Figures = field(default_factory=dict)
    """What the case has to report itself."""

    def count(self, figure: str) -> None:
        self.figures[figure] = self.figures.get(figure, 0) + 1

    @contextlib.asynccontextmanager
    async def client(self, port: int | None = None) -> AsyncIterator[Client]:
        reader, writer = await asyncio.open_connection("127.0.0.1", port or self.port, limit=1 << 20)
        try:
            yield Client(reader, writer)
        finally:
            writer.transport.abort()

    async def store(self, keys: list[str], size: int) -> None:
        async with self.client() as client:
            for key in keys:
                if not await client.ask(set_command(key, b"x" * size)):
                    raise SystemExit(f"{key} could not be stored")

    def page(self, path: str) -> bytes:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.admin}{path}", timeout=60) as response:
            return bytes(response.read())

    def metric(self, name: str) -> float:
        lines = (line.rsplit(" ", 1) for line in self.page("/metrics").decode().splitlines())
        return sum(float(line[1]) for line in lines if line[0].split("{")[0] == name)

    async def pause(self, seconds: float) -> None:
        """Stops the server of `main` for so long."""
        pid = next(iter(self.servers.values()))
        os.kill(pid, signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            os.kill(pid, signal.SIGCONT)


@dataclass(frozen=True)
class Case:
    name: str
    load: Callable[[Stage], Awaitable[None]]
    routes: dict[str, str]
    """Lua expressions by name."""
    settings: str = f'buffer_memory = "{BUFFER_MIB}MiB"'
    """Top-level TOML."""
    pool_settings: str = 'timeout = "5s"'
    is_shared: bool = False
    """Whether the bystander takes the route too, and so shares its functions and server connections."""


def stand_by(port: int, pipe: Connection) -> None:
    """Reads a small value every 5 ms, until it is told to report."""
    worst, failures = 0.0, 0
    with socket.create_connection(("127.0.0.1", port), timeout=60) as stream, stream.makefile("rb") as lines:
        stream.sendall(set_command("calm", b"1"))
        pipe.send(lines.readline())
        while not pipe.poll(0.005):
            began = time.monotonic()
            try:
                stream.sendall(b"get calm\r\n")
                is_hit = lines.readline().startswith(b"VALUE") and lines.read(8) == b"1\r\nEND\r\n"
            except OSError:
                is_hit = False
            worst, failures = max(worst, time.monotonic() - began), failures + (not is_hit)
    pipe.send({"wait_ms": worst * 1000, "bystander_failures": failures})


@contextlib.contextmanager
def bystander(port: int, figures: Figures) -> Iterator[None]:
    """It has a process of its own, so that its waits are not those of the load's."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=stand_by, args=(port, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield
        ours.send(None)
        figures |= ours.recv()
    finally:
        process.kill()
        process.join()


def write_config(folder: Path, case: Case, route: str, port: int, servers: list[int]) -> Path:
    main, other, calm = (f"127.0.0.1:{server}" for server in servers)
    pools = {"main": f"servers = {[main]}", "other": f"servers = {[other]}", "calm": f"servers = {[calm]}",
             "both": f'servers = {[main, other]}\nreplicas = 2\nhedge = "off"',
             "hedged": f'servers = {[main, other]}\nreplicas = 2\nhedge = "2ms"'}
    used = {name: pool for name, pool in pools.items() if name == "calm" or f"pools.{name}" in route}
    config = f'routes = "routes.lua"\n{case.settings}\n[[listen]]\naddress = "127.0.0.1:{port}"\n'
    config += "".join(f"[pools.{name}]\n{pool}\n{case.pool_settings}\n" for name, pool in used.items())
    if "pools.near" in route:
        config += f'[pools.near]\nembedded = {{ memory = "{NEAR_MIB}MiB" }}\n'
    root = route if case.is_shared else f"route.prefix({{ calm = pools.calm }}, {route})"
    (folder / "routes.lua").write_text(f"return {root}\n")
    (folder / "shuntly.toml").write_text(config)
    return folder / "shuntly.toml"


def play(case: Case, route: str, binary: Path, folder: Path, threads: int, seconds: float) -> Figures:
    """Runs the case on a fresh proxy and fresh servers."""
    with start_backends(3) as backends, contextlib.ExitStack() as stack:
        port, admin = free_port(), free_port()
        config = write_config(folder, case, route, port, list(backends))
        command = shlex.join([str(binary), "-t", str(threads), "--admin", f"127.0.0.1:{admin}", "-c", str(config)])
        pid = start(stack, "0" if threads == 1 else "0,1", command, port)
        stage = Stage(pid, port, admin, config, dict(list(backends.items())[:2]), seconds)

        async def load() -> None:
            await case.load(stage)

        with bystander(port, stage.figures):
            rest = resident_mib(pid)
            asyncio.run(load())
        return {"rest_mib": rest, "peak_mib": peak_mib(pid), **stage.figures}
