"""Runs the distributed suites that ship in the installed torch, on its Gloo and on rankwise.

"backend" is torch's suite for backends. It runs under the name "rankwise" too, where the tests that
are tied to Gloo by name skip themselves. "rpc" stands for the suites of RPC, distributed autograd
and optimizers, remote modules and DDP under those, which all ask for Gloo themselves.

It fails if a test that passes on Gloo fails on rankwise for no known reason.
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
GLOO, AS_GLOO, RANKWISE = "gloo", "rankwise as gloo", "rankwise"

KNOWN = {
    "test_ddp_logging_data_cpu": "it wants the backend's name and Gloo's number of threads from "
    "DDP's C++, which can read those only from torch's own class",
}


def forking(*bases):
    class Suite(*bases):
        def setUp(self):
            super().setUp()
            # A fork spares each rank the seconds of importing torch.
            self._start_processes(multiprocessing.get_context("fork").Process)

    # Some tests pickle themselves, which needs a class that can be found by its name.
    Suite.__name__ = Suite.__qualname__ = f"Forking{bases[0].__name__}"
    globals()[Suite.__name__] = Suite
    return Suite


def load_backend_suite():
    from torch.testing._internal import common_distributed

    for feature in ("plugin", "ddp", "subgroup"):
        common_distributed.DistTestCases.backend_feature[feature].add("rankwise")
    from torch.testing._internal.distributed import distributed_test as suite

    return {"": forking(suite.TestDistBackend, suite.DistributedTest._DistTestBase)}


def load_rpc_suites():
    from torch.testing._internal.common_distributed import MultiProcessTestCase
    from torch.testing._internal.distributed import rpc_utils
    from torch.testing._internal.distributed.rpc.tensorpipe_rpc_agent_test_fixture import (
        TensorPipeRpcAgentTestFixture,
    )

    return {
        f"{each.__name__}.": forking(each, TensorPipeRpcAgentTestFixture, MultiProcessTestCase)
        for each in rpc_utils.GENERIC_TESTS + rpc_utils.TENSORPIPE_TESTS
    }


SUITES = {"backend": load_backend_suite, "rpc": load_rpc_suites}


def play(options):
    """The suites read their settings as they are imported, so each backend needs a process."""
    tests = {
        prefix + name: suite(name)
        for prefix, suite in SUITES[options.suite]().items()
        for name in unittest.defaultTestLoader.getTestCaseNames(suite)
    }
    outcomes = {}
    for name in options.names or list(tests)[:: options.every]:
        result = unittest.TestResult()
        unittest.TestSuite([tests[name]]).run(result)
        problems = result.errors + result.failures
        if problems:
            outcomes[name] = FAILED, problems[0][1]
        else:
            outcomes[name] = (SKIPPED, result.skipped[0][1]) if result.skipped else (PASSED, "")
    options.play.write_text(json.dumps(outcomes))


def outcomes_on(backend, names, options):
    variables = {
        "BACKEND": backend.split()[-1],
        "RANKWISE_REPLACE_GLOO": str(int(backend == AS_GLOO)),
        "WORLD_SIZE": str(options.ranks),
        "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TP_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcomes")
        command = [sys.executable, Path(__file__).resolve(), f"--every={options.every}", *names]
        command += ["--suite", options.suite, "--play", path]
        variables["TMPDIR"] = folder
        played = subprocess.run(
            command, env=os.environ | variables, cwd=folder, capture_output=True, text=True
        )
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
    parser.add_argument("--suite", choices=SUITES, default="backend", help="default: backend")
    parser.add_argument("--ranks", type=int, default=3, help="for the backend suite (default: 3)")
    parser.add_argument("--every", metavar="N", type=int, default=1, help="only each N-th test")
    parser.add_argument("--play", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.play:
        return play(options)

    gloo = outcomes_on(GLOO, options.names, options)
    for name, (outcome, why) in gloo.items():
        if outcome == FAILED:
            print(f"  {name} failed: {last_line(why)}")
    expected = [name for name, (outcome, _) in gloo.items() if outcome == PASSED]
    if not expected:
        sys.exit("no test passed on gloo")
    broken = 0
    for backend in (AS_GLOO, RANKWISE) if options.suite == "backend" else (AS_GLOO,):
        for name, (outcome, why) in outcomes_on(backend, expected, options).items():
            if outcome == FAILED:
                broken += name not in KNOWN
                print(f"  {name} failed: {KNOWN.get(name, why)}", flush=True)
    if broken:
        sys.exit(f"{broken} failed on rankwise alone")


if __name__ == "__main__":
    main()
