"""Tells the launchers of one job from those of another that was given the same port."""

import hashlib
import json
import os

from rankwise import _environment as env
from rankwise._launch.job_spec import JobSpec

_COMMAND = "command"


def of(job: JobSpec) -> dict[str, str]:
    """Returns the user's name for the job, or else the ids of the scheduler and the launch."""
    if given := env.JOB_ID.read():
        return {"launch": f"{env.JOB_ID}={given}"}
    ids = {name: each.read() for name, each in env.SCHEDULER_JOBS.items() if each.read()}
    for launch, size in env.LAUNCH_SIZES.items():
        # A node that arrives later comes from another launch.
        if launch.read() and size.read() == str(job.nnodes) and not job.is_elastic:
            return {**ids, "launch": f"{launch}={launch.read()}"}
    # The program's folder may differ by node. The arguments may be secret, so they are hashed.
    words = [*map(os.path.basename, job.words[:1]), *job.words[1:]]
    return {**ids, "launch": f"{_COMMAND} {hashlib.sha256(json.dumps(words).encode()).hexdigest()}"}


def difference(ours: dict[str, str], theirs: object) -> str:
    """Returns a clause that says why node 0 belongs to another job, or an empty string."""
    if not isinstance(theirs, dict):
        return "belongs to another version of rankwise"
    # A node that was started over ssh has no scheduler's id, so only ids that both have count.
    for name in env.SCHEDULER_JOBS:
        if name in ours and theirs.get(name, ours[name]) != ours[name]:
            return f"belongs to {name} job {theirs[name]}, and this is job {ours[name]}"
    launches = [theirs["launch"], ours["launch"]]
    if launches[0] == launches[1]:
        return ""
    if all(each.startswith(_COMMAND) for each in launches):
        return "belongs to a job with another PROGRAM or other arguments"
    there, here = ("no id" if each.startswith(_COMMAND) else each for each in launches)
    return f"belongs to a job with {there}, and this node has {here}"
