"""The programs that are compared, what each can do, and the command and config that start it."""
import os
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from processes import free_port
from workloads import Workload

SHUNTLY = Path(os.environ.get("SHUNTLY", Path(__file__).resolve().parent.parent / "target/release/shuntly"))

# A peer is left out of a workload that needs something which is not listed for it.
PEERS = {
    "twemproxy": {"text"},
    "memcached-proxy": {"text", "meta", "tls"},
    "memcached": {"text", "meta", "binary", "tls"},
}


@dataclass(frozen=True)
class Setup:
    """What one run asks of a program. With no backends, it is the cache itself."""
    scratch: Path
    workload: Workload
    backends: list[int]
    threads: int
    port: int

    def servers(self) -> list[str]:
        return [f"127.0.0.1:{backend}" for backend in self.backends]

    def write(self, name: str, text: str) -> Path:
        (self.scratch / name).write_text(text)
        return self.scratch / name


@dataclass(frozen=True)
class Program:
    name: str
    command: Callable[[Setup], str]
    speaks: set[str]
    has_workers: bool = True


def memcached(port: int, threads: int = 1, connections: int = 4096) -> str:
    binary = os.environ.get("MEMCACHED_PROXY", "memcached")
    return f"{binary} -u nobody -l 127.0.0.1 -p {port} -t {threads} -m 1024 -c {connections}"


def memcached_server(setup: Setup) -> str:
    command = memcached(setup.port, setup.threads, max(4096, setup.workload.clients + 1000))
    if setup.workload.tls:
        command += f" -Z -o ssl_chain_cert={setup.scratch}/cert.pem,ssl_key={setup.scratch}/key.pem"
        # Room for a whole value saves it a little, and its default is 16 KiB.
        command += f",ssl_wbuf_size={max(16, setup.workload.value_bytes // 1024 + 1)}"
    return command


def memcached_proxy(setup: Setup) -> str:
    servers = ",".join(f'"{server}"' for server in setup.servers())
    routes = setup.write(
        "routes.lua", f'pools{{main={{backends={{{servers}}}}}}}\nroutes{{default=route_direct{{child="main"}}}}\n')
    return f"{memcached_server(setup)} -o proxy_config=routelib,proxy_arg={routes}"


def twemproxy(setup: Setup) -> str:
    servers = "".join(f"  - {server}:1\n" for server in setup.servers())
    config = setup.write(
        "twem.yml",
        f"main:\n  listen: 127.0.0.1:{setup.port}\n  distribution: ketama\n  timeout: 3000\n  servers:\n{servers}")
    command = f"nutcracker -c {config} -a 127.0.0.1 -s {free_port()}"
    return f"{command} -m {setup.workload.twemproxy_mbuf}" if setup.workload.twemproxy_mbuf else command


def relay(setup: Setup) -> str:
    return f"{setup.scratch}/relay {setup.port} {setup.backends[0]}"


# No peer, since it routes nothing: all keys are on the first backend.
FLOOR = Program("relay", relay, {"text", "meta", "binary"}, has_workers=False)


def peers(direct: bool = False) -> list[Program]:
    """Those that are installed."""
    if direct:
        return [Program("memcached", memcached_server, PEERS["memcached"])]
    found = []
    if shutil.which("nutcracker"):
        found.append(Program("twemproxy", twemproxy, PEERS["twemproxy"], has_workers=False))
    if "MEMCACHED_PROXY" in os.environ:
        found.append(Program("memcached-proxy", memcached_proxy, PEERS["memcached-proxy"]))
    return found


def shuntly_config(setup: Setup, routes: str) -> Path:
    config = f'routes = "{setup.write("shuntly.lua", routes).name}"\n' if routes else ""
    config += f'[[listen]]\naddress = "127.0.0.1:{setup.port}"\n'
    if setup.workload.tls:
        config += 'tls = { cert = "cert.pem", key = "key.pem" }\n'
    main = f"servers = {setup.servers()}" if setup.backends else 'embedded = { memory = "1024MiB" }'
    config += f"[pools.main]\n{main}\n"
    if routes:
        config += f"[pools.spare]\nembedded = {{}}\n[pools.near]\nembedded = {{}}\n[pools.replicated]\n{main}\nreplicas = 2\n"
    return setup.write("shuntly.toml", config)


def shuntly(name: str, template: str, routes: str = "", admin: int = 0) -> Program:
    """Only {flags} can carry a config, so a template without it has no TLS."""
    def command(setup: Setup) -> str:
        servers = " ".join(f"--server {server}" for server in setup.servers())
        if routes or setup.workload.tls:
            serving = f"-c {shuntly_config(setup, routes)}"
        else:
            serving = f"-l 127.0.0.1:{setup.port} {servers or '-m 1024'}"
        return template.format(flags=f"-t {setup.threads} --admin 127.0.0.1:{admin} {serving}", port=setup.port,
                               threads=setup.threads, servers=servers, ports=" ".join(map(str, setup.backends)))

    if routes and "{flags}" not in template:
        raise SystemExit(f"{name} cannot be given routes without {{flags}} in its command")
    return Program(name, command, {"text", "meta", "binary"} | ({"tls"} if "{flags}" in template else set()))


def templates(proxies: list[str]) -> dict[str, str]:
    """The commands of --proxy by name, or else the release build."""
    return dict(proxy.split("=", 1) for proxy in proxies) or {"shuntly": f"{shlex.quote(str(SHUNTLY))} {{flags}}"}
