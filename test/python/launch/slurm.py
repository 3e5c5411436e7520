"""A Slurm cluster on the hosts of a Network, from Debian's packages, which are only unpacked."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path

from command_line import BUILD, PATIENCE, environment
from programs import wait_until

_PACKAGES = ["munge", "slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins"]

_CONFIGURATION = """
ClusterName=test
SlurmctldHost={controller}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={scratch}/munge.socket
PluginDir={plugins}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
StateSaveLocation={scratch}
SlurmctldPidFile={scratch}/slurmctld.pid
SlurmdPidFile={scratch}/%n.pid
SlurmdSpoolDir={scratch}/%n
NodeName={nodes} CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def unpack() -> Path:
    """Returns the root of the packages' files, with those of the libraries that this host lacks."""
    root = BUILD.parent / "peers" / "slurm"
    if root.exists():
        return root
    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:

        def call(*command):
            return subprocess.check_output(command, cwd=scratch, text=True, timeout=5 * PATIENCE)

        call("apt-get", "-qq", "update")
        plan = call("apt-get", "--simulate", "--no-install-recommends", "install", *_PACKAGES)
        wanted = {*_PACKAGES, *re.findall(r"^Inst (\S+)", plan, re.MULTILINE)}
        call("apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", *wanted)
        for package in Path(scratch).glob("*.deb"):
            call("dpkg", "-x", package, "root")
        Path(scratch, "root").rename(root)
    return root


class Cluster(contextlib.ExitStack):
    """A context manager. Every host is a node with 4 CPUs, and the first also the controller."""

    def __init__(self, hosts):
        super().__init__()
        self._hosts = hosts
        self._root = unpack()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._start(stack)
            self.push(stack.pop_all())
        return self

    def prefix(self):
        """The start of a command that runs on the first node, with Slurm's tools on PATH."""
        variables = map("=".join, self._variables.items())
        return [*self._hosts[0].prefix(), "env", *variables]

    def _start(self, stack):
        # munged insists that anybody may look into the folder of its socket.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        scratch.chmod(0o755)
        [plugins] = self._root.glob("usr/lib/*/slurm-wlm")
        nodes = ",".join(host.name for host in self._hosts)
        names = {"controller": self._hosts[0].name, "nodes": nodes}
        configuration = scratch / "slurm.conf"
        configuration.write_text(_CONFIGURATION.format(scratch=scratch, plugins=plugins, **names))
        self._variables = {
            "SLURM_CONF": str(configuration),
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
            "PATH": f"{self._root / 'usr/bin'}:{environment()['PATH']}",
        }
        log = stack.enter_context((scratch / "log").open("w"))
        daemons = []

        def start(host, program, *arguments):
            command = [*host.prefix(), self._root / "usr/sbin" / program, *arguments]
            variables = environment(**self._variables)
            daemons.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
            stack.enter_context(daemons[-1])
            stack.callback(daemons[-1].kill)

        def once(condition):
            def check():
                assert all(each.poll() is None for each in daemons), Path(log.name).read_text()
                return condition()

            wait_until(check)

        key = scratch / "munge.key"
        key.write_bytes(bytes(range(128)))
        key.chmod(0o600)
        files = [f"--{name}-file={scratch}/munge.{name}" for name in ("key", "pid", "seed")]
        start(self._hosts[0], "munged", "-F", f"--socket={scratch}/munge.socket", *files)
        once((scratch / "munge.socket").exists)
        start(self._hosts[0], "slurmctld-wlm", "-D")
        for host in self._hosts:
            start(host, "slurmd-wlm", "-D", "-d", self._root / "usr/sbin/slurmstepd-wlm")
        states = [*self.prefix(), "sinfo", "--noheader", "--format=%t"]
        once(lambda: subprocess.run(states, capture_output=True).stdout == b"idle\n")
