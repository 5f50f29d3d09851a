"""Runs a module as the two ranks of two hosts, which are network namespaces joined by a link with a delay. Needs root.

Not every kernel has netem, so this process carries the packets between two TUN devices itself.
"""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque

_TUNSETIFF, _TUN_WITHOUT_HEADER, _MTU = 0x400454CA, 0x1001, 65000


def ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


def connect(host: str, address: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", host.encode(), _TUN_WITHOUT_HEADER))
    ip(f"link set {host} netns {host}")
    for line in (f"addr add {address}/24 dev {host}", f"link set {host} mtu {_MTU} up", "link set lo up"):
        ip(f"-n {host} {line}")
    return device


def carry(devices: list[int], delay: float, ranks: list[subprocess.Popen[bytes]]) -> None:
    """Until both ranks have ended, or one has failed."""
    packets, other = deque[tuple[float, int, bytes]](), dict(zip(devices, reversed(devices), strict=True))
    while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
        wait = max(packets[0][0] - time.monotonic(), 0) if packets else 0.5
        for device in select.select(devices, [], [], wait)[0]:
            packets.append((time.monotonic() + delay, other[device], os.read(device, _MTU)))
        while packets and packets[0][0] <= time.monotonic():
            os.write(*packets.popleft()[1:])


def main(round_trip_ms: str, module: str, *arguments: str) -> int:
    hosts, ranks = [f"bench{os.getpid()}-{rank}" for rank in (0, 1)], list[subprocess.Popen[bytes]]()
    try:
        for host in hosts:
            ip(f"netns add {host}")
        devices = [connect(host, f"10.78.0.{rank + 1}") for rank, host in enumerate(hosts)]
        for rank, host in enumerate(hosts):
            place = {"RANK": rank, "GROUP_RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1}
            place |= {"MASTER_ADDR": "10.78.0.1", "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": host}
            variables = os.environ | {name: str(value) for name, value in place.items()} | {"TORCHELASTIC_RUN_ID": "a"}
            command = ["ip", "netns", "exec", host, sys.executable, "-m", module, *arguments]
            ranks.append(subprocess.Popen(command, env=variables))
        carry(devices, float(round_trip_ms) / 2000, ranks)
        return int(any(rank.returncode for rank in ranks))
    finally:
        for process in ranks:
            process.kill()
        for host in hosts:
            subprocess.run(["ip", "netns", "del", host], check=False)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
