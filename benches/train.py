#!/usr/bin/env python3
"""Give a build of shuntly every usual kind of work, so that it can count which of its branches run.

tools/release runs this. The compiler takes code that is not reached here for cold, and makes it small rather than fast.
"""
import os
import signal
from collections.abc import Iterator
from dataclasses import replace

from compare import ROUTES
from harness import Harness, options, prepared, start_backends
from programs import Program, shuntly, templates
from workloads import FANIN, LARGE, MULTIGET, PIPELINE, WORKLOADS, Workload

# Five times as much as the small store below holds.
CROWDED = replace(PIPELINE, value_bytes=400, keys=200_000)


def lessons(template: str, folder: str) -> Iterator[tuple[Program, Workload, int]]:
    """Each is a program, its work and its number of servers."""
    plain = shuntly("plain", template)
    for workload in WORKLOADS.values():
        yield from ((plain, workload, servers) for servers in (0, 3))
    yield plain, PIPELINE, 30
    for name, routes in ROUTES.items():
        for workload in (PIPELINE, FANIN, LARGE):
            yield shuntly(name, template, routes), replace(workload, keys=min(workload.keys, 10_000)), 3
    for disk in ("", f"--dir {folder}/saved", f"--dir {folder}/tier --disk 256"):
        small = shuntly("small", template.replace("{flags}", f"-t 1 --admin off -l 127.0.0.1:{{port}} -m 16 {disk}"))
        # The later ones start from the files that the first has left.
        for workload in (CROWDED, replace(CROWDED, protocol="meta"), replace(MULTIGET, value_bytes=400)):
            yield small, workload, 0


def teach(harness: Harness, program: Program, workload: Workload, servers: int) -> None:
    with start_backends(servers) as backends, harness.serving(program, workload, list(backends)) as (pid, port):
        workload = replace(workload, connects_first=False)
        harness.run(workload, port, harness.seconds)
        # Half of these keys have not been stored.
        harness.run(replace(workload, keys=2 * workload.keys), port, harness.seconds / 4)
        # The counts are written at a clean exit.
        os.kill(pid, signal.SIGTERM)
        ending = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        if ending is None or ending.si_status:
            raise SystemExit(f"{program.name} did not end cleanly: {ending}")


def main() -> None:
    args = options(__doc__, seconds=0.4).parse_args()
    with prepared(args) as harness:
        for template in templates(args.proxy).values():
            for lesson in lessons(template, str(harness.scratch)):
                teach(harness, *lesson)


if __name__ == "__main__":
    main()
