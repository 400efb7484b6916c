"""Run programs under the same load in interleaved rounds, and report their median figures.

The program under test has CPU 0 to itself, or both CPUs if it has two workers. The load generator
and the memcached backends share CPU 1. Everything stays on 127.0.0.1.
"""
import argparse
import contextlib
import json
import signal
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from processes import cpu_seconds, free_port, peak_mib, start
from programs import PEERS, Program, Setup, memcached
from workloads import Workload

Figures = dict[str, float]

SHARES = {"cpu_share": "cpu_us", "p50_share": "p50_us", "p99_share": "p99_us"}

# figure: heading, decimals
COLUMNS = {
    "cpu_us": ("CPU us/req", 2), "key_cpu_us": ("CPU us/key", 3), "backend_cpu_us": ("backends", 2),
    "per_second": ("req/s", 0), "p50_us": ("p50 us", 0), "p99_us": ("p99 us", 0), "peak_mib": ("peak MiB", 1),
    "cpu_share": ("CPU share", 2), "p50_share": ("p50 share", 2), "p99_share": ("p99 share", 2),
    "growth": ("growth", 2), "rest_mib": ("rest MiB", 1), "client_bytes": ("B/client", 0),
}


@dataclass(frozen=True)
class Harness:
    scratch: Path
    rounds: int
    seconds: float
    threads: int

    def compare(self, programs: list[Program], workload: Workload, servers: int = 3) -> dict[str, Figures]:
        """Median figures of each program that can do the workload; rounds are interleaved so drift hits all alike."""
        samples: dict[str, list[Figures]] = {}
        with start_backends(servers) as backends:
            for _ in range(self.rounds):
                for program in (program for program in programs if workload.needs() <= program.speaks):
                    with self.serving(program, workload, list(backends)) as (pid, port):
                        figures = self.measure([pid, *backends.values()], port, workload)
                        samples.setdefault(program.name, []).append(figures)
        return medians(samples)

    @contextlib.contextmanager
    def serving(self, program: Program, workload: Workload, backends: list[int]) -> Iterator[tuple[int, int]]:
        """Yields the process id and port of a fresh program, through which every key has been stored."""
        port = free_port()
        command = program.command(Setup(self.scratch, workload, backends, self.threads, port))
        with contextlib.ExitStack() as stack:
            pid = start(stack, "0,1" if self.threads > 1 and program.has_workers else "0", command, port)
            try:
                self.run(workload.fill(), port, 0)
                yield pid, port
            except SystemExit as failure:
                raise SystemExit(f"{program.name}: {failure}\n{workload}") from None

    def run(self, workload: Workload, port: int, seconds: float) -> bytes:
        command = workload.command(self.scratch / "load", port, seconds)
        load = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        if load.returncode:
            raise SystemExit(f"the load generator failed: {load.stdout.decode()}")
        return load.stdout

    @contextlib.contextmanager
    def clients(self, workload: Workload, port: int) -> Iterator[Callable[[], bytes]]:
        """Yields a function that runs the load. With `connects_first`, the clients are idle before and after it."""
        if not workload.connects_first:
            yield lambda: self.run(workload, port, self.seconds)
            return
        command = workload.command(self.scratch / "load", port, self.seconds)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as load:
            def line() -> bytes:
                assert load.stdout
                if not (text := load.stdout.readline()):
                    raise SystemExit("the load generator failed")
                return text

            def go() -> bytes:
                assert load.stdin
                load.stdin.write(b"\n")
                return line()

            line()
            yield go

    def measure(self, pids: list[int], port: int, workload: Workload) -> Figures:
        """pids[0] is the program under test; the rest are its backends."""
        with self.clients(workload, port) as go:
            before = [cpu_seconds(pid) for pid in pids]
            result = json.loads(go())
            if result["errors"] or result["misses"] or result["wrong"]:
                raise SystemExit(f"errors, misses or wrong replies on a filled cache: {result}")
            spent = [(cpu_seconds(pid) - was) * 1e6 / result["requests"] for pid, was in zip(pids, before)]
        return {"cpu_us": spent[0], "key_cpu_us": spent[0] / workload.keys_per_get, "backend_cpu_us": sum(spent[1:]),
                "per_second": result["requests"] / result["seconds"],
                "p50_us": result["p50_us"], "p99_us": result["p99_us"], "peak_mib": peak_mib(pids[0])}


@contextlib.contextmanager
def start_backends(servers: int) -> Iterator[dict[int, int]]:
    """Yields the process ids of fresh memcached servers, by port."""
    with contextlib.ExitStack() as stack:
        yield {port: start(stack, "1", memcached(port), port) for port in (free_port() for _ in range(servers))}


@contextlib.contextmanager
def prepared(args: argparse.Namespace) -> Iterator[Harness]:
    """Builds the load generator and the relay, and makes a throwaway certificate that memcached's `nobody` can read."""
    # Unwinding is what stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        scratch.chmod(0o755)
        for name in ("load", "relay"):
            source = Path(__file__).with_name(f"{name}.c")
            subprocess.run(["cc", "-O2", "-o", scratch / name, source, "-lssl", "-lcrypto", "-lm"], check=True)
        subprocess.run(["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes",
                        "-days", "1", "-subj", "/CN=localhost", "-keyout", "key.pem", "-out", "cert.pem"],
                       cwd=scratch, check=True, capture_output=True)
        (scratch / "key.pem").chmod(0o644)
        yield Harness(scratch, args.rounds, args.seconds, args.threads)


def options(description: str | None, seconds: float, proxies: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if proxies:
        parser.add_argument("--proxy", action="append", default=[], metavar="NAME=COMMAND",
                            help="measure this instead of target/release/shuntly; repeatable")
    parser.add_argument("--threads", type=int, choices=(1, 2), default=1, help="workers of each program that has them")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=seconds)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    return parser


def names(choices: list[str]) -> Callable[[str], list[str]]:
    """An argument type: some of the choices, separated by commas."""
    def parse(text: str) -> list[str]:
        if not set(text.split(",")) <= set(choices):
            raise argparse.ArgumentTypeError(f"choose from {','.join(choices)}")
        return text.split(",")
    return parse


def medians(samples: dict[str, list[Figures]]) -> dict[str, Figures]:
    return with_shares({name: {figure: statistics.median(row[figure] for row in rows) for figure in rows[0]}
                        for name, rows in samples.items()})


def with_shares(results: dict[str, Figures]) -> dict[str, Figures]:
    """A share is of the lowest figure among the peers, whichever of them has it."""
    if peers := [figures for name, figures in results.items() if name in PEERS]:
        for figures in results.values():
            for share, figure in SHARES.items():
                figures[share] = figures[figure] / min(peer[figure] for peer in peers)
    return results


def print_heading(title: str, columns: list[str]) -> None:
    print(f"{title:18}{'program':17}" + "".join(f"{COLUMNS[column][0]:>11}" for column in columns))


def print_rows(title: str, columns: list[str], results: dict[str, Figures]) -> None:
    for name, figures in results.items():
        cells = (f"{figures[column]:.{COLUMNS[column][1]}f}" if column in figures else "-" for column in columns)
        print(f"{title:18}{name:17}" + "".join(f"{cell:>11}" for cell in cells), flush=True)
