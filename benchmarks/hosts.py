"""Two hosts on one Linux machine: network namespaces joined by a link of limited rate.

    python benchmarks/hosts.py 2gbit -m isoshard bench --model wide

runs the rest of the command under torchrun, with one rank on each. It needs root and iproute2.
"""

import contextlib
import os
import subprocess
import sys

# From the range that RFC 2544 reserves for benchmarks. They exist only inside the namespaces.
ADDRESSES = "198.18.0.1", "198.18.0.2"
LINK = "link0"


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def two_hosts(rate):
    names = [f"isoshard-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        peer = "peer", "name", LINK, "netns", names[1]
        ip("-n", names[0], "link", "add", LINK, "type", "veth", *peer)
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", LINK)
            for link in "lo", LINK:
                ip("-n", name, "link", "set", link, "up")
            limit = "root", "tbf", "rate", rate, "burst", "1mb", "latency", "50ms"
            ip("netns", "exec", name, "tc", "qdisc", "add", "dev", LINK, *limit)
        yield names


def torchrun(names, index, command, **options):
    """Start host `index`'s launcher. The port is private to the first namespace."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={index}"]
    launcher += [f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1"}
    full = ["ip", "netns", "exec", names[index], *launcher, *map(str, command)]
    return subprocess.Popen(full, env=environment, **options)


if __name__ == "__main__":
    with two_hosts(sys.argv[1]) as hosts:
        launchers = [torchrun(hosts, index, sys.argv[2:]) for index in range(2)]
        try:
            sys.exit(max(launcher.wait() for launcher in launchers))
        finally:
            for launcher in launchers:
                launcher.terminate()
