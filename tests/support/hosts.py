"""Two hosts: network namespaces that a veth pair joins, and that reach nothing else."""

import subprocess
from contextlib import contextmanager

ADDRESSES = ("10.0.0.1", "10.0.0.2")
INTERFACE = "wire"


class Host:
    def __init__(self, *unshare):
        """It lasts until its ``holder`` ends."""
        self.holder = subprocess.Popen(
            [*unshare, "--net", "sh", "-c", "echo; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self.holder.stdout.readline(), "unshare could not make a network namespace"
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--user", "--net", "--preserve-credentials"]

    def ip(self, arguments):
        subprocess.run([*self.enter, "ip", *arguments.split()], check=True)

    def unplug(self):
        """Packets to it vanish, and no connection is closed."""
        self.ip(f"address flush dev {INTERFACE}")


@contextmanager
def two_hosts():
    first = Host("unshare", "--map-root-user")
    with first.holder:
        second = Host(*first.enter, "unshare")
        with second.holder:
            first.ip(f"link add {INTERFACE} type veth peer name {INTERFACE} netns {second.holder.pid}")
            for host, address in zip((first, second), ADDRESSES, strict=True):
                host.ip(f"address add {address}/24 dev {INTERFACE}")
                host.ip(f"link set {INTERFACE} up")
                host.ip("link set lo up")
            yield first, second
