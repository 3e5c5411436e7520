"""Several hosts on one machine, for the benchmarks and the tests. It needs root and iproute2.

Each host has its own network, host name and /etc/hosts, and an `eth0` on a common bridge that leads
nowhere else. The namespaces have no names, and end with this process.
"""

import contextlib
import ctypes
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from processes import Child, running

_KINDS = {"net": "--net", "uts": "--uts", "mnt": "--mount"}
_CLONE_FS = 0x200
_ETH_P_ALL = 3
_SO_RCVBUFFORCE = 33


def may_make_hosts() -> bool:
    probe = ["unshare", *_KINDS.values(), "true"]
    return subprocess.run(probe, stderr=subprocess.DEVNULL, check=False).returncode == 0


class Host:
    def __init__(self, name: str, address: str, stack: contextlib.ExitStack) -> None:
        self.name = name
        self.address = address
        command = ["unshare", *_KINDS.values(), "cat"]
        holder = stack.enter_context(
            running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert holder.stdin and holder.stdout
        self.pid: int = holder.pid
        # The process holds the namespaces open. It has entered them once it echoes.
        os.write(holder.stdin.fileno(), b".")
        if holder.stdout.read(1) != b".":
            raise OSError("cannot make namespaces; this needs root")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._names = folder / "hosts"
        self.know({})
        self.run("mount", "--bind", str(self._names), "/etc/hosts")
        # UCX finds interfaces there. All of a new /sys would hide what is mounted on the old.
        self.run("mount", "--mkdir", "-t", "sysfs", "sysfs", f"{folder}/sys")
        for part in ("class/net", "devices/virtual/net"):
            self.run("mount", "--bind", f"{folder}/sys/{part}", f"/sys/{part}")
        self.run("umount", f"{folder}/sys")  # Or removing the folder from this host would enter it.
        self.run("hostname", name)
        self.ip("link set lo up")

    def prefix(self) -> list[str]:
        """The start of a command that runs on this host."""
        return ["nsenter", "--target", str(self.pid), *_KINDS.values(), f"--wd={os.getcwd()}"]

    def run(self, *command: str) -> None:
        subprocess.run([*self.prefix(), *command], check=True)

    def ip(self, *commands: str) -> None:
        for command in commands:
            self.run("ip", *command.split())

    def know(self, addresses: dict[str, str]) -> None:
        """Sets the names that resolve here."""
        lines = [f"{address} {name}\n" for name, address in addresses.items()]
        self._names.write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def enter(self) -> None:
        """Moves the calling thread, and those that it starts later, to this host."""
        libc = ctypes.CDLL(None, use_errno=True)
        directory = os.getcwd()
        libc.unshare(_CLONE_FS)
        for kind in _KINDS:
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                if libc.setns(namespace.fileno(), 0) != 0:
                    raise OSError(ctypes.get_errno(), f"cannot enter host {self.name}")
        os.chdir(directory)

    def cut_off(self) -> None:
        """Drops every packet to and from other hosts, without a word to either side. Needs nft."""
        self._drop("iifname != lo", "oifname != lo")

    def drop_packets_of(self, others: "Iterable[Host]") -> None:
        """As cut_off(), for the packets to and from those hosts alone."""
        addresses = f"{{ {', '.join(each.address for each in others)} }}"
        self._drop(f"ip saddr {addresses}", f"ip daddr {addresses}")

    def _drop(self, incoming: str, outgoing: str) -> None:
        chains = (
            f"chain {hook}s {{ type filter hook {hook} priority 0; {match} drop; }};"
            for hook, match in [("input", incoming), ("output", outgoing)]
        )
        self.run("nft", f"table inet partition {{ {' '.join(chains)} }}")

    def reconnect(self) -> None:
        """Undoes either of those."""
        self.run("nft", "delete table inet partition")

    def shape(self, megabits: int) -> None:
        """Limits what this host sends on eth0."""
        limits = f"rate {megabits}mbit burst 256k latency 20ms"
        self.run("tc", *f"qdisc add dev eth0 root tbf {limits}".split())

    def cap_flows(self, megabits: int, port: int) -> None:
        """Limits each flow that this host sends to or from four ports, as clouds do.

        `port` is the first, and a multiple of four. Seven bits of the flow's other port choose its
        class. A host's next ports differ in those.
        """
        commands = ["qdisc add dev eth0 root handle 1: htb"]
        for bits in range(128):
            name = f"1:{bits + 1:x}"
            limits = f"rate {megabits}mbit burst 128k cburst 128k quantum 60000"
            commands.append(f"class add dev eth0 parent 1: classid {name} htb {limits}")
            for known, other in [("sport", "dport"), ("dport", "sport")]:
                match = f"match ip {known} {port} 0xfffc match ip {other} {bits * 2} 0xfe"
                commands.append(f"filter add dev eth0 parent 1: prio 1 u32 {match} flowid {name}")
        command = [*self.prefix(), "tc", "-batch", "-"]
        subprocess.run(command, input="\n".join(commands) + "\n", text=True, check=True)

    @contextlib.contextmanager
    def capture(self) -> Iterator[bytearray]:
        """Collects the Ethernet frames that this host sends and receives on eth0."""
        frames = bytearray()

        def collect(pipe: Connection) -> bytearray:
            self.enter()
            with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ALL)) as tap:
                tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 256 << 20)
                tap.bind(("eth0", _ETH_P_ALL))
                tap.settimeout(0.05)
                pipe.send("listening")
                while True:
                    try:
                        frames.extend(tap.recv(1 << 17))
                    except TimeoutError:
                        if pipe.poll():
                            return frames

        with Child("the capture", collect, 60) as child:
            child.receive()
            yield frames
            frames.extend(child.request())

    def plug(self, switch: "Host", interface: str, address: str) -> None:
        port = f"{interface}-{self.name}"
        switch.ip(
            f"link add {port} type veth peer name {interface} netns {self.pid}",
            f"link set {port} master bridge0 up",
        )
        subnet = "/64 nodad" if ":" in address else "/24"
        self.ip(f"address add {address}{subnet} dev {interface}", f"link set {interface} up")


class Network(contextlib.ExitStack):
    """A context manager. The hosts are node-a, node-b and so on, and know each other's names."""

    def __init__(self, count: int, *, ipv6: bool = False) -> None:
        super().__init__()
        with contextlib.ExitStack() as stack:
            self.switch = Host("switch", "", stack)
            self.switch.ip("link add bridge0 type bridge mcast_snooping 0", "link set bridge0 up")
            subnet = "fd00:77::" if ipv6 else "10.77.0."
            self.hosts = [
                Host(f"node-{chr(ord('a') + i)}", f"{subnet}{i + 1}", stack) for i in range(count)
            ]
            for host in self.hosts:
                host.plug(self.switch, "eth0", host.address)
                host.know({each.name: each.address for each in self.hosts})
            self.push(stack.pop_all())

    def delay(self, host: Host, milliseconds: int) -> None:
        """Holds up each packet to and from `host`. Needs vde-switch and vde-wirefilter.

        They do it in user space, between two taps, since not every kernel has netem.
        """
        self.switch.ip(
            "tuntap add near mode tap",
            "tuntap add far mode tap",
            "link add bridge1 type bridge mcast_snooping 0",
            "link set bridge1 up",
            f"link set eth0-{host.name} master bridge1",
            "link set near master bridge1 up",
            "link set far master bridge0 up",
        )
        hub = Path(self.enter_context(tempfile.TemporaryDirectory()), "hub")

        def start(*command: str) -> "subprocess.Popen[bytes]":
            # They end when their input does.
            words = [*self.switch.prefix(), *command]
            return self.enter_context(
                running(words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            )

        switch = start("vde_switch", "--hub", "--tap", "near", "--sock", str(hub))
        while not (hub / "ctl").exists():
            if switch.poll() is not None:
                raise OSError("a delay needs vde-switch, vde-wirefilter and /dev/net/tun")
            time.sleep(0.01)
        start("wirefilter", "-v", f"{hub}:tap://far", "-d", str(milliseconds))

    def __enter__(self) -> "Network":
        return self
