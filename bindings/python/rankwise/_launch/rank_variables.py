"""The environment that `rankwise run` gives its ranks."""

from rankwise import _environment as env
from rankwise._launch import debugging
from rankwise._launch.attempt_state import AttemptState
from rankwise._launch.job_spec import JobSpec
from rankwise._launch.processes import base_environment
from rankwise._launch.rendezvous import NodeGroup

_MOST_HOSTS = 16  # A newcomer needs only one living host, and tries all that it is given.


def of(job: JobSpec, nodes: NodeGroup, state: AttemptState, rank: int) -> dict[str, object]:
    assert state.store is not None
    address = state.nodes[state.store.node].address
    left = [key for key in state.nodes if key == nodes.key or key not in state.departed]
    numbered = left if job.is_elastic else list(state.nodes)
    variables: dict[str, object] = {
        **base_environment(job.ranks),
        "RANK": rank,
        "WORLD_SIZE": state.world_size,
        "LOCAL_RANK": state.ranks_of(nodes.key).index(rank),
        "LOCAL_WORLD_SIZE": job.ranks,
        "NODE_RANK": numbered.index(nodes.key),
        "MASTER_ADDR": address,
        "MASTER_PORT": nodes.master_port,
        "RANKWISE_STORE": f"{address} {nodes.master_port} {state.store.port}",
        "RANKWISE_TOKEN": nodes.token,
        "RANKWISE_RESTART_COUNT": state.restarts,
        # Programs that were written for torchrun expect these names.
        "GROUP_RANK": numbered.index(nodes.key),
        "GROUP_WORLD_SIZE": len(numbered),
        "TORCHELASTIC_RESTART_COUNT": state.restarts,
        **debugging.variables(rank, job.stdin_rank),
    }
    if not env.TOKEN.read():
        variables[env.JOB_TOKEN] = nodes.token
    if rank in state.waiting:
        variables[env.JOIN] = 1
        variables["MASTER_ADDR"] = ",".join(state.hosts_for_newcomers()[:_MOST_HOSTS])
        # It is only a hint, but a program may well check that RANK is below it.
        variables["WORLD_SIZE"] = max(state.world_size, state.ranks_of(nodes.key).stop)
    return variables
