"""The work that clients send, and the command line of load.c that sends it."""
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    clients: int
    depth: int = 1
    keys_per_get: int = 1
    set_percent: int = 10
    value_bytes: int = 100
    keys: int = 100_000
    protocol: str = "text"
    tls: bool = False
    # Whether clients connect, and leave, outside the measured window.
    connects_first: bool = False
    # Batches offered in a second. Without it, each client sends again as soon as it is answered.
    rate: int = 0
    # The size of twemproxy's buffers, where its default does not suit the work.
    twemproxy_mbuf: int | None = None

    def needs(self) -> set[str]:
        return {self.protocol, "tls"} if self.tls else {self.protocol}

    def fill(self) -> "Workload":
        return Workload(clients=4, depth=16, set_percent=100, value_bytes=self.value_bytes, keys=self.keys,
                        tls=self.tls)

    def command(self, load: Path, port: int, seconds: float) -> list[str]:
        flags = {"-m": self.protocol == "meta", "-b": self.protocol == "binary", "-t": self.tls,
                 "-w": self.connects_first, f"-r{self.rate}": self.rate > 0}
        shape = self.clients, self.depth, self.keys_per_get, self.set_percent, self.value_bytes, self.keys
        return ["taskset", "-c", "1", str(load), *(flag for flag, on in flags.items() if on),
                *map(str, (port, *shape, seconds))]


FANIN = Workload(clients=128)
PIPELINE = Workload(clients=16, depth=32)
MULTIGET = Workload(clients=16, keys_per_get=50, set_percent=0)
LARGE = Workload(clients=16, value_bytes=100_000, keys=1_000)

WORKLOADS = {
    "single": Workload(clients=1),
    "fanin": FANIN,
    "pipeline": PIPELINE,
    "gets": replace(PIPELINE, set_percent=0),
    "multiget": MULTIGET,
    "large": LARGE,
    "meta": replace(PIPELINE, protocol="meta"),
    "binary": replace(MULTIGET, protocol="binary"),
    "tls-fanin": replace(FANIN, tls=True, connects_first=True),
    "tls-pipeline": replace(PIPELINE, tls=True, connects_first=True),
    "tls-large": replace(LARGE, tls=True, connects_first=True),
}
