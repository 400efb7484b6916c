"""Start servers on loopback, pinned to CPUs, and read what they cost from /proc."""
import contextlib
import itertools
import os
import shlex
import socket
import subprocess
import tempfile
import time
from pathlib import Path

LISTEN = "0A"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def listens(pid: int, port: int) -> bool:
    """Connecting would not tell, since another program may have taken the port."""
    with contextlib.suppress(OSError), open("/proc/net/tcp") as table:
        rows = (line.split() for line in itertools.islice(table, 1, None))
        listeners = itertools.takewhile(lambda row: row[3] == LISTEN, rows)
        sockets = {f"socket:[{row[9]}]" for row in listeners if row[1].endswith(f":{port:04X}")}
        return any(os.readlink(fd) in sockets for fd in Path(f"/proc/{pid}/fd").iterdir())
    return False


def start(stack: contextlib.ExitStack, cpus: str, command: str, port: int) -> int:
    """Returns the process's id once it listens. It is killed when the stack closes."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(["taskset", "-c", cpus, *shlex.split(command)],
                                   stdout=subprocess.DEVNULL, stderr=log)
        stack.callback(process.wait)
        stack.callback(process.kill)
        deadline = time.monotonic() + 20
        while process.poll() is None and time.monotonic() < deadline:
            if listens(process.pid, port):
                return process.pid
            time.sleep(0.01)
        log.seek(0)
        raise SystemExit(f"did not start listening: {command}\n{log.read()}")


def cpu_seconds(pid: int) -> float:
    return sum(int(f.read_text().split()[0]) for f in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def status_mib(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def peak_mib(pid: int) -> float:
    return status_mib(pid, "VmHWM")


def resident_mib(pid: int) -> float:
    return status_mib(pid, "VmRSS")
