"""What the launcher tells the user about the failures of an attempt."""

from rankwise._launch import debugging
from rankwise._launch.attempt_state import AttemptState
from rankwise._launch.errors import name_ranks
from rankwise._launch.failures import Failure, first_cause
from rankwise._launch.job_spec import JobSpec
from rankwise._launch.output import Output


class Reporter:
    def __init__(self, job: JobSpec, output: Output) -> None:
        self._job, self._output = job, output

    def survived(self, failure: Failure, state: AttemptState, is_replaced: bool) -> None:
        """Reports a failure that has not ended the attempt."""
        consequence = ""
        if is_replaced:
            count = state.respawns[state.node_of(failure.ranks[0])]
            consequence = f"; starting replacement {count} of {self._job.respawn}"
        elif failure.ranks and (state.members or state.some_rank_succeeded):
            consequence = "; the job goes on without it"
        self._describe(failure, failure.what + consequence)

    def failed(self, state: AttemptState, heading: str) -> int:
        """Sums up a failed attempt, and returns the exit code of its first cause."""
        cause = first_cause(state.failures)
        self._describe(cause, f"{heading}: {cause.what}")
        if others := {rank for each in state.failures for rank in each.ranks} - set(cause.ranks):
            self._output.say(f"  {name_ranks(others)} also failed")
        if state.too_few:
            self._output.say(f"  {state.too_few}")
        return cause.code

    def _describe(self, failure: Failure, message: str) -> None:
        if len(failure.ranks) == 1:
            self._output.show_hidden_tail(failure.ranks[0])
        self._output.say(message)
        if failure.exception:
            self._output.say(f"  {failure.exception}")
        if "BdbQuit" in failure.exception and failure.ranks != [self._job.stdin_rank or 0]:
            self._output.say(f"  {debugging.advice(failure.ranks[0])}")
