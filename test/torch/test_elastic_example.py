"""examples/elastic_ddp.py reaches the weights of an undisturbed run while its processes die."""

import contextlib
import re
import time

import pytest
import torch

from command_line import PATIENCE, RANKWISE, REPO, environment
from processes import running

EXAMPLE = REPO / "examples" / "elastic_ddp.py"


class Launchers(contextlib.ExitStack):
    """They all write to one file, since rank 0 moves from one to another."""

    def __init__(self, folder, *options):
        super().__init__()
        folder.mkdir()
        self._log, self._weights, self._options = folder / "log", folder / "weights", options

    def start(self, host, *flags):
        example = [EXAMPLE, *self._options, "--save", self._weights]
        log = self.enter_context(self._log.open("a"))
        command = [*host.prefix(), *RANKWISE, "run", *flags, *example]
        return self.enter_context(running(command, env=environment(), stdout=log, stderr=log))

    def wait_for(self, text):
        deadline = time.monotonic() + PATIENCE
        while text not in self._log.read_text():
            assert time.monotonic() < deadline, self._log.read_text()
            time.sleep(0.05)

    def finish(self, *launchers):
        """Returns the accuracy, the weights, and the ranks of each group that has trained."""
        self.wait_for("Test accuracy")
        codes, log = [each.wait(PATIENCE) for each in launchers], self._log.read_text()
        assert not any(codes), log
        [accuracy] = re.findall(r"Test accuracy: ([\d.]+)%", log)
        groups = re.findall(r"training on ranks \[(.*)\]", log)
        return float(accuracy), torch.load(self._weights), groups


def require_same_result(disturbed, undisturbed):
    assert disturbed[0] == undisturbed[0]
    torch.testing.assert_close(disturbed[1], undisturbed[1], rtol=0, atol=1e-9)


def test_rank_0_is_replaced(hosts, tmp_path):
    with (
        Launchers(tmp_path / "calm", "--epochs", 3) as calm,
        Launchers(tmp_path / "job", "--epochs", 3, "--kill", 1, "--ranks", 2) as job,
    ):
        alone = calm.start(hosts[1], "-n", 1)
        result = job.finish(job.start(hosts[0], "-n", 2, "--respawn", 1))
        assert result[2] == ["0, 1", "1", "1, 2"]
        require_same_result(result, calm.finish(alone))


@pytest.mark.slow
def test_every_process_and_the_first_nodes_launcher_are_replaced_in_turn(hosts, tmp_path):
    flags = ["--nnodes", "1:2", "--master-addr", "node-a", "--respawn", 1]
    with Launchers(tmp_path / "job", "--kill", 3, "--ranks", 3) as job:
        first = job.start(hosts[0], *flags, "-n", 2, "--node-rank", 0)
        second = job.start(hosts[1], *flags, "-n", 1, "--node-rank", 1)
        # The first node has no replacement left for rank 1, so the job waits for a third rank.
        job.wait_for("training on ranks [2, 3]")
        first.kill()
        job.wait_for("training on ranks [2]")
        result = job.finish(job.start(hosts[0], *flags, "-n", 2, "--node-rank", 0), second)
    assert result[2][0] == "0, 1, 2" and result[2][-1] == "4, 5, 6"
    with Launchers(tmp_path / "calm") as calm:
        require_same_result(result, calm.finish(calm.start(hosts[0], "-n", 3)))
    assert result[0] > 95
