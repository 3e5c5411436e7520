"""Tells the launchers of one job from those of another that was given the same port."""

import hashlib
import json
import os

from rankwise._launch.job_spec import JobSpec

_GIVEN = "RANKWISE_JOB_ID"
_COMMAND = "command"
# A node that was started over ssh has none of these, so they count only where both nodes have one.
_SCHEDULERS = {"SLURM_JOB_ID": "Slurm job", "PBS_JOBID": "PBS job", "LSB_JOBID": "LSF job"}
# What names a launch, and what counts its processes.
_LAUNCHES = {"PMIX_NAMESPACE": "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_ID": "SLURM_STEP_NUM_TASKS"}


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def of(job: JobSpec) -> dict[str, str]:
    """The user's name for the job, or else the scheduler's with that of the launch."""
    if given := _variable(_GIVEN):
        return {"launch": f"{_GIVEN}={given}"}
    ids = {title: value for name, title in _SCHEDULERS.items() if (value := _variable(name))}
    for name, size in _LAUNCHES.items():
        if _variable(name) and _variable(size) == str(job.nodes):
            return {**ids, "launch": f"{name}={_variable(name)}"}
    # Nodes may keep the program in different folders. A digest, since arguments may be secret.
    words = [*map(os.path.basename, job.words[:1]), *job.words[1:]]
    return {**ids, "launch": f"{_COMMAND} {hashlib.sha256(json.dumps(words).encode()).hexdigest()}"}


def difference(ours: dict[str, str], theirs: object) -> str:
    """What shows that node 0 is of another job, as a clause about it. Empty if nothing does."""
    if not isinstance(theirs, dict):
        return "belongs to another version of rankwise"
    for title in _SCHEDULERS.values():
        if title in ours and theirs.get(title, ours[title]) != ours[title]:
            return f"belongs to {title} {theirs[title]}, and this is job {ours[title]}"
    launches = [theirs["launch"], ours["launch"]]
    if launches[0] == launches[1]:
        return ""
    if all(each.startswith(_COMMAND) for each in launches):
        return "belongs to a job with another PROGRAM or other arguments"
    there, here = ("no id" if each.startswith(_COMMAND) else each for each in launches)
    return f"belongs to a job with {there}, and this node has {here}"
