"""Run a command as ranks on two pretend hosts, joined by a link of a given rate. Needs Linux, root and iproute2.

    python profiling/slow_link.py 500mbit python profiling/benchmark.py top2
    python profiling/slow_link.py --ranks-per-host 2 none python profiling/benchmark.py fine --wire 1

Each host is a network namespace, whose end of the link is the device `wire`. Ranks on one host talk at full speed.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

DEVICE = "wire"
ADDRESSES = "10.99.0.1", "10.99.0.2"
UNSHAPING = ["tc", "qdisc", "replace", "dev", DEVICE, "root", "noqueue"]


def run(*command: str) -> None:
    subprocess.run(command, check=True)


def shaping(rate: str, burst: str = "128kb") -> list[str]:
    """The command that limits what a host sends. A smaller burst splits packets, which costs CPU time."""
    return ["tc", "qdisc", "replace", "dev", DEVICE, "root", "tbf", "rate", rate, "burst", burst, "limit", "512kb"]


def bytes_sent() -> int | None:
    """What this host has put on the link so far; None outside the launcher."""
    counter = Path(f"/sys/class/net/{DEVICE}/statistics/tx_bytes")
    return int(counter.read_text()) if counter.exists() else None


@contextmanager
def two_hosts(rate: str) -> Iterator[list[str]]:
    hosts = [f"smartmoe-{os.getpid()}-{host}" for host in range(2)]
    with ExitStack() as cleanup:
        for host in hosts:
            run("ip", "netns", "add", host)
            cleanup.callback(run, "ip", "netns", "del", host)
        run("ip", "link", "add", DEVICE, "netns", hosts[0], "type", "veth", "peer", "name", DEVICE, "netns", hosts[1])
        for host, address in zip(hosts, ADDRESSES):
            run("ip", "-n", host, "addr", "add", f"{address}/24", "dev", DEVICE)
            for device in "lo", DEVICE:
                run("ip", "-n", host, "link", "set", device, "up")
            if rate != "none":
                run("ip", "netns", "exec", host, *shaping(rate))
        yield hosts


def launch(hosts: list[str], per_host: int, command: list[str]) -> int:
    """Each rank gets the variables that torchrun would set, and each host half of the cores."""
    cores, ranks = sorted(os.sched_getaffinity(0)), []
    try:
        for rank in range(2 * per_host):
            host, local = divmod(rank, per_host)
            variables = {"RANK": rank, "WORLD_SIZE": 2 * per_host, "GROUP_RANK": host, "LOCAL_RANK": local}
            variables |= {"LOCAL_WORLD_SIZE": per_host, "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": 29500}
            variables |= {"GLOO_SOCKET_IFNAME": DEVICE, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
            pinned = ["taskset", "-c", ",".join(map(str, cores[host::2] or cores))]
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            ranks.append(subprocess.Popen(["ip", "netns", "exec", hosts[host], *pinned, *command], env=environment))
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.2)
        return next(filter(None, codes), 0)
    finally:
        for process in ranks:
            process.kill()
            process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks-per-host", type=int, default=1)
    parser.add_argument("rate", help="as tc spells it, such as 500mbit, or none")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.command:
        parser.error("give a command to run")
    if os.geteuid():
        parser.error("making network namespaces needs root")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed
    with two_hosts(args.rate) as hosts:
        return launch(hosts, args.ranks_per_host, args.command)


if __name__ == "__main__":
    sys.exit(main())
