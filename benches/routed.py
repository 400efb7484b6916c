#!/usr/bin/env python3
"""Become shuntly with one of several route tables, as a contender of compare.py.

    compare.py --proxy 'select=benches/routed.py select {port} {ports}'
"""
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# The load generator's keys all start with "user:".
ROUTES = {
    "pool": "return pools.main",
    "failover": """
        local main = route.failover { pools.main, pools.spare }
        return route.prefix({ ["session:"] = pools.spare, ["page:"] = pools.spare, ["user:"] = main }, pools.spare)
    """,
    "select": """
        local main, spare = pools.main, pools.spare
        return route.select(function(req) return req.key:find(":eu:", 1, true) and spare or main end)
    """,
    "custom": "return route.custom(function(req) return pools.main:send(req) end)",
    "replicas": "return pools.replicated",
}


def main() -> None:
    name, port, *backends = sys.argv[1:]
    servers = [f"127.0.0.1:{backend}" for backend in backends]
    folder = ROOT / "target" / "routed" / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "routes.lua").write_text(ROUTES[name])
    (folder / "shuntly.toml").write_text(
        f'routes = "routes.lua"\n[pools.main]\nservers = {servers}\n[pools.spare]\nembedded = {{}}\n'
        f"[pools.replicated]\nservers = {servers}\nreplicas = 2\n")
    flags = ["--threads", "1", "--admin", "127.0.0.1:0", "--listen", f"127.0.0.1:{port}"]
    os.execv(ROOT / "target/release/shuntly", ["shuntly", "--config", str(folder / "shuntly.toml"), *flags])


if __name__ == "__main__":
    main()
