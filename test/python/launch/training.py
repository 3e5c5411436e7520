"""An elastic program for the launcher to heal, and a view of its members."""

import json
import os
import signal

from programs import Program, state, wait_until

_LOOP = """
    import rankwise as rw, rankwise.elastic

    def report(step, size):
        draft = HERE / f"draft-{os.getpid()}"
        draft.write_text(json.dumps({**os.environ, "pid": os.getpid(), "step": step, "size": size}))
        draft.rename(HERE / f"member-{os.getpid()}")

    @rw.elastic.run
    def train(state):
        while not rw.all_reduce((HERE / "stop").exists(), "max"):
            state.step += 1
            with open(HERE / f"steps-{os.getpid()}", "a") as steps:
                print(state.step, file=steps)
            during_step()
            report(state.step, rw.all_reduce(1))
            state.commit()

    rw.init_process_group()
    train(rw.elastic.State(step=0))
"""


class Training:
    """The ranks take steps until the test calls finish()."""

    def __init__(self, program: Program, before: str = "", after: str = "") -> None:
        """`before` may define during_step()."""
        self._program = program
        self.script = program.write("def during_step(): time.sleep(0.02)\n", before, _LOOP, after)

    def members(self, size: int) -> dict[int, dict]:
        """Waits until that many living processes have summed to that. Returns them by RANK."""
        found = []

        def agree():
            reports = self._program.directory.glob("member-*")
            every = [json.loads(path.read_text()) for path in reports]
            found[:] = [e for e in every if e["size"] == size and state(e["pid"]) not in "ZT"]
            return len(found) == size

        wait_until(agree, 60)
        return {int(each["RANK"]): each for each in found}

    def kill(self, member: dict) -> None:
        os.kill(member["pid"], signal.SIGKILL)
        self.await_end(member)

    def await_end(self, *members: dict) -> None:
        wait_until(lambda: all(state(member["pid"]) == "Z" for member in members))

    def steps_of(self, member: dict) -> list[int]:
        path = self._program.directory / f"steps-{member['pid']}"
        return list(map(int, path.read_text().split()))

    def finish(self) -> None:
        self._program.touch("stop")
