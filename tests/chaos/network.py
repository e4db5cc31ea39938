"""A network namespace for each daemon. This process's own routes between them, and can refuse to."""

import asyncio
import os
import socket
import sys
from asyncio.subprocess import DEVNULL, PIPE
from pathlib import Path

INSIDE = "CHAOS_HUB"


def become_hub():
    """Run this program again in a fresh namespace, so that it cannot touch the machine's network."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if not os.environ.pop(INSIDE, None):
        as_root = ["--map-root-user"] if os.geteuid() else []
        os.execvpe("unshare", ["unshare", "--net", *as_root, *sys.orig_argv], os.environ | {INSIDE: "1"})
    if len(socket.if_nameindex()) > 1:
        sys.exit("the namespace has more than its loopback interface")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


async def ip(*commands, through=()):
    process = await asyncio.create_subprocess_exec(*through, "ip", "-batch", "-", stdin=PIPE)
    await process.communicate("".join(f"{command}\n" for command in commands).encode())
    assert process.returncode == 0, commands


async def tc(command, through=()):
    process = await asyncio.create_subprocess_exec(*through, "tc", *command.split())
    assert await process.wait() == 0, command


async def shape(device, rate, through=()):
    """Limit what leaves a device to a rate such as "100mbit"."""
    await tc(f"qdisc replace dev {device} root tbf rate {rate} burst 128kb latency 50ms", through)


class Host:
    """Its namespace lasts as long as a `cat` that reads from this process."""

    def __init__(self, number):
        self.address, self._gateway, self._link = f"10.0.{number}.2", f"10.0.{number}.1", f"host{number}"

    async def __aenter__(self):
        self._holder = await asyncio.create_subprocess_exec(
            "unshare", "--net", "cat", stdin=PIPE, stdout=PIPE, stderr=DEVNULL
        )
        self._holder.stdin.write(b"\n")
        assert await self._holder.stdout.readline(), "cannot make a network namespace"
        self.enter = ("nsenter", f"--net=/proc/{self._holder.pid}/ns/net")
        await ip(
            f"link add {self._link} type veth peer name eth0 netns {self._holder.pid}",
            f"address add {self._gateway}/24 dev {self._link}",
            f"link set {self._link} up",
            "link set lo up",
        )
        await ip(
            f"address add {self.address}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
            f"route add default via {self._gateway}",
            through=self.enter,
        )
        return self

    async def __aexit__(self, *_):
        self._holder.stdin.close()
        await self._holder.wait()

    async def cut(self, others):
        """Packets between this host and those vanish, with no reset and no error."""
        await ip(*self._rules("add", others))

    async def mend(self, others):
        await ip(*self._rules("delete", others))

    def _rules(self, verb, others):
        preference = 100 + int(self.address.split(".")[2])  # so that two hosts' rules for one pair differ
        for other in others:
            for source, target in ((self, other), (other, self)):
                yield f"rule {verb} pref {preference} from {source.address} to {target.address} blackhole"

    async def cut_port(self, port):
        """Packets to and from one of this host's TCP ports vanish, as behind a firewall."""
        await ip(*self._port_rules("add", port))

    async def mend_port(self, port):
        await ip(*self._port_rules("delete", port))

    def _port_rules(self, verb, port):
        yield f"rule {verb} pref 50 to {self.address} ipproto tcp dport {port} blackhole"
        yield f"rule {verb} pref 50 from {self.address} ipproto tcp sport {port} blackhole"

    async def slow_down(self, rate):
        await shape("eth0", rate, through=self.enter)

    async def speed_up(self):
        await tc("qdisc delete dev eth0 root", through=self.enter)
