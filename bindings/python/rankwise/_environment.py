"""The one place in the Python package that reads environment variables.

The variables by which a rank learns its rank and finds its job, such as those of Slurm and MPI, are
read in C++, in csrc/bootstrap/launcher_env.cpp.
"""

import os


class Variable(str):
    """The name of an environment variable."""

    def read(self) -> str:
        """Returns the value without the spaces around it, or an empty string if it is not set."""
        return os.environ.get(self, "").strip(" \t\n\r\f\v")

    def write(self, value: str) -> None:
        os.environ[self] = value

    def remove(self) -> str:
        return os.environ.pop(self)


TOKEN = Variable("RANKWISE_TOKEN")  # The secret that a job's processes share.
JOB_TOKEN = Variable("RANKWISE_JOB_TOKEN")  # A copy of that, if the launcher has made it up.
BACKEND = Variable("RANKWISE_BACKEND")
REPLACE_GLOO = Variable("RANKWISE_REPLACE_GLOO")  # _rankwise_torch.py reads it.
JOB_ID = Variable("RANKWISE_JOB_ID")  # The user's name for the job.
JOIN = Variable("RANKWISE_JOIN")  # Whether the process is to join a job that is running.
MESH = Variable("RANKWISE_MESH")  # The value of `rankwise run --mesh`.
DRIVE = Variable("RANKWISE_DRIVE")  # The value of `rankwise run --drive`.
STORE = Variable("RANKWISE_STORE")  # The host, master port and real port of the launcher's store.
WORKER_CONFIG = Variable("RANKWISE_WORKER_CONFIG")  # The settings of a Session's worker, as JSON.
RANK, WORLD_SIZE = Variable("RANK"), Variable("WORLD_SIZE")  # A launcher sets these for a rank.
LOCAL_WORLD_SIZE = Variable("LOCAL_WORLD_SIZE")
MASTER_ADDR, MASTER_PORT = Variable("MASTER_ADDR"), Variable("MASTER_PORT")  # The job's address.
HEARTBEAT_TIMEOUT = Variable("RANKWISE_HEARTBEAT_TIMEOUT")
TIMEOUTS = [Variable("RANKWISE_TIMEOUT"), HEARTBEAT_TIMEOUT]
CONFIG_HOME = Variable("XDG_CONFIG_HOME")  # The key file's folder lies there.
BREAKPOINT = Variable("PYTHONBREAKPOINT")  # The function that Python's breakpoint() calls.
LIBRARY_PATH = Variable("LD_LIBRARY_PATH")  # The GPU benchmark finds NCCL there.

# A platform that starts `rankwise run` on each node gives the node's rank in one of these.
NODE_RANKS = [Variable("NODE_RANK"), Variable("JOB_COMPLETION_INDEX")]
# Kubeflow, SageMaker and AWS Batch give their nodes as a number, a range or a list of hosts.
NODE_COUNTS = [
    *map(Variable, ["PET_NNODES", "SM_HOST_COUNT", "SM_HOSTS", "AWS_BATCH_JOB_NUM_NODES"])
]
SAGEMAKER_HOST, SAGEMAKER_HOSTS = Variable("SM_CURRENT_HOST"), Variable("SM_HOSTS")
# These identify a scheduler's job, and tell apart the launchers of jobs that share a node.
SLURM_JOB, SLURM_STEP = Variable("SLURM_JOB_ID"), Variable("SLURM_STEP_ID")
SCHEDULER_JOBS = {"Slurm": SLURM_JOB, "PBS": Variable("PBS_JOBID"), "LSF": Variable("LSB_JOBID")}
# Each key identifies one run of mpirun or srun, and its value counts that run's processes.
LAUNCH_SIZES = {
    Variable("PMIX_NAMESPACE"): Variable("OMPI_COMM_WORLD_SIZE"),
    SLURM_STEP: Variable("SLURM_STEP_NUM_TASKS"),
}


def for_torchrun(flag: str) -> Variable:
    """Returns the variable from which torchrun takes a flag such as --node-rank."""
    return Variable("PET_" + flag.removeprefix("--").replace("-", "_").upper())


def inherited() -> dict[str, str]:
    """Copies the environment for a child, without the variables that describe an enclosing job."""
    names = (RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT, "LOCAL_RANK", LOCAL_WORLD_SIZE)
    return {
        name: value
        for name, value in os.environ.items()
        if name not in names and not name.startswith((STORE, DRIVE, JOIN, "TORCHELASTIC_"))
    }
