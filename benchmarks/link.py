"""A private loopback interface with a rate limit and its own byte counter. Needs Linux and iproute2."""

import pathlib
import subprocess


def isolated(command: list[str]) -> list[str]:
    """`command` in a new network namespace."""
    return ["unshare", "--map-root-user", "--net", *command]


def bring_up(megabits: float | None, ranks: int) -> None:
    """Call inside the namespace. The ranks share one queue, so it runs at their combined rate."""
    if int(subprocess.check_output(["ip", "-o", "link", "show", "up"]).count(b"\n")):
        raise RuntimeError("Refusing to change the interfaces of a network namespace that is in use.")
    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "9000"], check=True)
    if megabits:
        shape = f"tc qdisc add dev lo root tbf rate {ranks * megabits}mbit burst 32kb latency 2s"
        subprocess.run(shape.split(), check=True)


def bytes_sent(interface: str = "lo") -> int:
    for line in pathlib.Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == interface:
            return int(counters.split()[8])
    raise LookupError(f"No interface {interface}")
