"""Runs the backend suite that ships in the installed torch, on its Gloo and on rankwise.

It fails if a test passes on Gloo and fails on rankwise. A test that the suite keeps for backends
that it knows by name is also tried with rankwise in Gloo's place, and only reported.
"""

import argparse
import collections
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PASSED, SKIPPED, FAILED = "passed", "skipped", "failed"
IN_DISGUISE = "rankwise as gloo"
NO_DISGUISE = 3
"""The exit status where torch builds Gloo's groups itself, so that nothing can take its place."""


def load(backend):
    """The suite reads its settings as it is imported, so each backend needs a process."""
    os.environ["BACKEND"] = backend.split()[-1]
    import torch.distributed as dist
    from torch.testing._internal import common_distributed

    for feature in ("plugin", "ddp", "subgroup"):
        common_distributed.DistTestCases.backend_feature[feature].add("rankwise")
    if backend == IN_DISGUISE:
        if hasattr(dist.Backend, "_ensure_backend_registered"):
            dist.Backend._ensure_backend_registered("gloo")
        if "GLOO" not in dist.Backend._plugins:
            sys.exit(NO_DISGUISE)
        dist.Backend._plugins["GLOO"] = dist.Backend._plugins["RANKWISE"]
    from torch.testing._internal.distributed import distributed_test as suite

    class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # A fork spares each rank the seconds of importing torch.
            self._start_processes(multiprocessing.get_context("fork").Process)

    return Suite


def play(backend, names, every, path):
    suite = load(backend)
    outcomes = {}
    for name in names or unittest.defaultTestLoader.getTestCaseNames(suite)[::every]:
        result = unittest.TestResult()
        unittest.TestSuite([suite(name)]).run(result)
        problems = result.errors + result.failures
        if problems:
            outcomes[name] = FAILED, problems[0][1]
        else:
            outcomes[name] = (SKIPPED, result.skipped[0][1]) if result.skipped else (PASSED, "")
    Path(path).write_text(json.dumps(outcomes))


def outcomes_on(backend, names, options):
    variables = {"WORLD_SIZE": str(options.ranks), "OMP_NUM_THREADS": "1"}
    variables |= {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcomes")
        command = [sys.executable, Path(__file__).resolve(), f"--every={options.every}", *names]
        command += ["--play", backend, path]
        variables["TMPDIR"] = folder
        played = subprocess.run(
            command, env=os.environ | variables, cwd=folder, capture_output=True, text=True
        )
        if played.returncode == NO_DISGUISE:
            print(f"{backend}: not run, since nothing can take Gloo's place in this torch")
            return {}
        if played.returncode != 0:
            sys.exit(f"the suite could not run on {backend}:\n{played.stderr[-4000:]}")
        outcomes = json.loads(path.read_text())
    counts = collections.Counter(outcome for outcome, _ in outcomes.values())
    tally = ", ".join(f"{counts[each]} {each}" for each in (PASSED, SKIPPED, FAILED))
    print(f"{backend}: {tally}", flush=True)
    return outcomes


def last_line(text):
    lines = [line for line in text.splitlines() if "Error" in line or "Exception" in line]
    return (lines or text.splitlines() or [""])[-1].strip()[:200]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", metavar="TEST", nargs="*", help="default: all")
    parser.add_argument("--ranks", type=int, default=3, help="default: 3")
    parser.add_argument("--every", metavar="N", type=int, default=1, help="only each N-th test")
    parser.add_argument("--play", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.play:
        return play(options.play[0], options.names, options.every, options.play[1])

    gloo = outcomes_on("gloo", options.names, options)
    ours = outcomes_on("rankwise", options.names, options)
    expected = [name for name, (outcome, _) in gloo.items() if outcome == PASSED]
    tied = [name for name in expected if ours[name][0] == SKIPPED]
    broken = [name for name in expected if ours[name][0] == FAILED]
    print(f"Of the {len(expected)} that pass on gloo, {len(tied)} are tied to it by name.")
    for name, (outcome, why) in (outcomes_on(IN_DISGUISE, tied, options) if tied else {}).items():
        if outcome != PASSED:
            print(f"  {name} {outcome}: {last_line(why)}")
    for name in [name for name, (outcome, _) in gloo.items() if outcome == FAILED]:
        print(f"{name} failed on gloo, and {ours[name][0]} on rankwise: {last_line(gloo[name][1])}")
    for name in broken:
        print(f"{name} passed on gloo, and failed on rankwise:\n{ours[name][1]}")
    if broken or not expected:
        sys.exit(f"{len(broken)} failed on rankwise alone, and {len(expected)} passed on gloo")


if __name__ == "__main__":
    main()
