"""How a launcher finds its job under --nnodes MIN:MAX, or starts it if there is none."""

import contextlib
import math
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import rankwise
from rankwise import _environment as env
from rankwise import _native
from rankwise._core.group import wrap
from rankwise._launch import addresses, job_id, job_traces
from rankwise._launch.errors import CommandError, say
from rankwise._launch.events import JobCreated, NodeArrived, NodeInfo
from rankwise._launch.group_log import GROUP_ID, GroupEventLog
from rankwise._launch.job_spec import JobSpec
from rankwise._launch.job_traces import CallListener, LauncherList
from rankwise._launch.rendezvous import (
    ANY_NODE,
    host_store,
    other_job,
    settings_of,
    token_of,
    waiting_for,
)

_DEFAULT_HEARTBEAT_SECONDS = 60.0
# A launcher that may start the job looks this often whether the one that it waits for has ended.
_SEARCH_SECONDS = 5.0
_PAUSE_SECONDS = 0.2


class Membership(NamedTuple):
    """A launcher's place among the others."""

    log: GroupEventLog
    created: JobCreated
    token: str
    calls: CallListener | None  # Only the launcher that has created the job has one.
    launcher_list: LauncherList | None  # Only a launcher on the master's host has one.


@contextlib.contextmanager
def join_launchers(job: JobSpec, known_hosts: Sequence[str]) -> Iterator[Membership]:
    """`known_hosts` are those of the running job, if its survivors have named them."""
    assert job.master_addr is not None and job.master_port
    port, ids = job.master_port, job_id.of(job)
    hosts = list(known_hosts) or job.master_addr.split(",")
    launcher_list = LauncherList(ids, port)
    with contextlib.ExitStack() as stack:
        with waiting_for(f"the job at {','.join(hosts)}:{port}"):
            may_create = not known_hosts and job.node_rank <= 0 and addresses.is_local(hosts[0])
            found = _join_or_listen(job, hosts, launcher_list) if may_create else None
            found = found or _join(hosts, port, job.join_timeout)
        stack.enter_context(job_traces.mark_host(port))
        if isinstance(found, CallListener):
            calls = found
            stack.callback(calls.close)
            created = JobCreated(secrets.token_hex(16), ids, settings_of(job), hosts[0])
            log = GroupEventLog(_create(hosts[0], port), [created])
        else:
            calls, log = None, GroupEventLog(found)
        stack.callback(log.close)
        created = _read_creation(log, hosts[0], port)
        own = NodeInfo(job.node_rank, socket.gethostname(), job.ranks, settings_of(job))
        _require_same_job(job, created, own)
        token, address = token_of(created.nonce), addresses.own_address(hosts)
        # This port is open for as long as the launcher lives, so a refusal there proves its death.
        beacon = host_store(address, 0, token)
        stack.callback(beacon.close, 0)
        at_master = addresses.is_local(created.master_addr)
        log.post(NodeArrived(log.key, *own[:3], address, beacon.port, at_master))
        yield Membership(log, created, token, calls, launcher_list if at_master else None)


def _join_or_listen(
    job: JobSpec, hosts: list[str], launcher_list: LauncherList
) -> rankwise.Group | CallListener:
    """Joins the job if there is any sign of it, and otherwise takes the master port."""
    port, deadline = job.master_port or 0, time.monotonic() + job.join_timeout
    calls: CallListener | None = None
    found_port_taken = has_reported = False
    with contextlib.ExitStack() as stack:
        while True:
            listed, is_marked = launcher_list.possibly_alive(), job_traces.host_is_marked(port)
            try:
                if calls is None and not is_marked:
                    calls = CallListener(hosts[0], port, job_id.of(job))
                    stack.callback(calls.close)
            except CommandError:
                # Another launcher on this host may be just about to create the job.
                if found_port_taken and not listed:
                    raise
                found_port_taken = True
            called = calls.hosts_of_running_job() if calls else []
            if calls and not (listed or called or is_marked):
                stack.pop_all()
                return calls
            try:
                seconds = min(deadline - time.monotonic(), _SEARCH_SECONDS)
                return _join(list(dict.fromkeys([*called, *listed, *hosts])), port, seconds)
            except CommandError as error:
                problem = str(error)
            if listed:
                problem += (
                    f". It may still be running on {', '.join(dict.fromkeys(listed))}, so this "
                    f"node starts no second one. If it is not, delete {launcher_list.path}"
                )
            if time.monotonic() >= deadline:
                raise CommandError(problem)
            if not has_reported and (listed or is_marked):
                has_reported = True
                say(f"{problem}. Trying again")
            time.sleep(_PAUSE_SECONDS)


def _create(address: str, port: int) -> rankwise.Group:
    try:
        return _form(address, port, _group_timeout(), join=False)
    except (rankwise.Error, ValueError) as error:
        raise CommandError(f"cannot start the job: {error}") from error


def _join(hosts: Sequence[str], port: int, timeout: float) -> rankwise.Group:
    try:
        group = _form(",".join(hosts), port, max(timeout, 0.1), join=True)
    except (rankwise.Error, ValueError) as error:
        raise CommandError(f"cannot join the job: {str(error).rstrip('.')}") from error
    group.timeout = _group_timeout()
    return group


def _form(hosts: str, port: int, timeout: float, join: bool) -> rankwise.Group:
    """The secret is the user's, from which the job's own token follows once the nonce is known."""
    place = GROUP_ID.encode(), [0], None, False, "tcp", 0, 1, None, "cpu", timeout, b""
    return wrap(
        _native.form_independent_group(
            *place, master_addr=hosts.encode(), master_port=port, join=join
        )
    )


def _group_timeout() -> float:
    """Heartbeats find most losses. This limit is for a launcher that is stopped on a near host."""
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(env.HEARTBEAT_TIMEOUT.read())) < math.inf:
            return 3 * seconds
    return 3 * _DEFAULT_HEARTBEAT_SECONDS


def _read_creation(log: GroupEventLog, host: str, port: int) -> JobCreated:
    try:
        log.catch_up()
    except rankwise.Error as error:
        raise CommandError(f"cannot join the job: {error}") from error
    if not log.unread or not isinstance(created := log.unread.popleft(), JobCreated):
        raise CommandError(f"the job at {host}:{port} ended as this node joined it")
    return created


def _require_same_job(job: JobSpec, created: JobCreated, own: NodeInfo) -> None:
    if difference := job_id.difference(job_id.of(job), created.ids):
        raise other_job(f"{job.master_addr}:{job.master_port}", difference)
    for name, value in created.settings.items():
        if (ours := own.settings.get(name)) != value:
            who = own._replace(node=ANY_NODE)
            raise CommandError(f"{name} is {value} in the running job, and {ours} on {who}", 2)
