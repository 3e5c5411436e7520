"""`rankwise bench`, and the parts of the comparison that need no MPI."""

import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys

import pytest

from command_line import BUILD, PATIENCE, RANKWISE, REPO, environment, rankwise

QUICK = ["-n", "2", "-w", "1", "--batches", "1"]
MOVERS = {
    *("all_reduce", "broadcast", "all_gather", "reduce", "reduce_scatter", "all_to_all"),
    *("gather", "scatter", "send_recv", "ping_pong"),
}

# Preloaded, it stands between the benchmark and the library and spoils one element of each result.
_SPOILER = """
#include <dlfcn.h>
#include <rankwise/group.h>

int rankwise::Group::run(const Op& op) const {
  using Run = int (*)(const Group*, const Op&);
  const auto real = reinterpret_cast<Run>(dlsym(RTLD_NEXT, "_ZNK8rankwise5Group3runERKNS_2OpE"));
  const int sender = real(this, op);
  if (rank() == 1 && op.output.dtype == DType::Float32) {
    static_cast<float*>(op.output.data)[op.output.count - 1] = 0.5f;
  }
  return sender;
}
"""


@pytest.fixture
def bench(tmp_path):
    """Runs the benchmark briefly, and returns its JSON with the printed rows added."""

    def run(*flags, **options):
        path = tmp_path / "results.json"
        stdout = rankwise("bench", *QUICK, *flags, "--json", path, **options).stdout
        rows = [line.split() for line in stdout.splitlines() if not line.startswith("#")]
        return {**json.loads(path.read_text()), "stdout": stdout, "rows": rows}

    return run


def test_table_and_json_agree(bench):
    report = bench("-b", "1K", "-e", "1M", "-f", "32")
    assert report["ranks"] == 2
    assert report["library"].startswith("rankwise")
    header = "# size count type redop root time algbw busbw #wrong"
    assert header.split() in [line.split() for line in report["stdout"].splitlines()]
    assert [result["size"] for result in report["results"]] == [1 << 10, 1 << 15, 1 << 20]
    for row, result in zip(report["rows"], report["results"], strict=True):
        assert row[:5] == [str(result["size"]), str(result["size"] // 4), "float32", "sum", "-1"]
        assert float(row[5]) == pytest.approx(result["time_us"], rel=1e-4, abs=1e-3)
        assert result["algbw"] == pytest.approx(result["size"] / result["time_us"] / 1e3, rel=1e-4)
        assert (row[8], result["wrong"], result["iterations"]) == ("0", 0, 2)


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_every_collective(bench, ranks):
    results = bench("--ranks", ranks, "-C", "all", "-b", "30", "-e", "3M", "-f", "10")["results"]
    expected = MOVERS - {"send_recv", "ping_pong"} if ranks == 1 else MOVERS
    assert {result["collective"] for result in results} == expected | {"barrier"}
    assert {result["wrong"] for result in results} == {0}
    others = (ranks - 1) / ranks
    factors = {"all_reduce": 2 * others, "all_gather": others, "broadcast": 1}
    for result in results:
        if (factor := factors.get(result["collective"])) is not None:
            assert result["busbw"] == pytest.approx(result["algbw"] * factor, rel=1e-4)
        if result["collective"] == "all_gather":
            assert result["size"] == 4 * result["count"] * ranks


def test_every_type_and_operator(bench):
    flags = ["--ranks=3", "-dall", "--op=all", "-b40K", "-e40KiB", "--in-place", "--pin"]
    results = bench(*flags)["results"]
    assert len({(result["type"], result["redop"]) for result in results}) == 8 * 7 + 4 * 5
    assert {(result["wrong"], result["in_place"]) for result in results} == {(0, True)}


def test_root_and_check_flags(bench):
    flags = ["-C", "broadcast", "-b", "0", "-e", "4", "-d", "half"]
    assert [row[:5] for row in bench(*flags)["rows"]] == [
        [size, count, "float16", "none", "rotate"] for size, count in ("00", "21", "42")
    ]
    assert [row[4] for row in bench(*flags, "-r", "rotate,0")["rows"]] == ["rotate"] * 3 + ["0"] * 3
    report = bench(*flags, "-r", "1", "-c", "0", "--no-rewrite")
    assert not report["rewrite"]
    assert {(row[4], row[8]) for row in report["rows"]} == {("1", "N/A")}
    assert {(result["root"], result["wrong"]) for result in report["results"]} == {(1, None)}


def test_limits_and_shared_buffers_leave_the_results_right(bench):
    report = bench("-C", "all", "-b", "1M", "-e", "1M", "--limits", "--shared")
    assert report["rewrite"]
    for row, result in zip(report["rows"], report["results"], strict=True):
        limits = [result["flag_us"], result["memcpy_us"]]
        assert [float(text) for text in row[9:]] == pytest.approx(limits, rel=1e-4, abs=1e-3)
        assert result["wrong"] == 0
    assert "--limits needs 2" in rankwise("bench", "--ranks", 1, "--limits", code=2).stderr


def test_joins_the_job_of_a_launcher():
    stdout = rankwise("run", "-n", 3, *RANKWISE, "bench", *QUICK, "-e", "8").stdout
    assert stdout.count("3 ranks") == stdout.count("Wrong values: 0") == 1


def test_a_closed_pipe_ends_a_rank_as_it_does_any_program():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        alone = environment(RANK="0", WORLD_SIZE="1")
        rankwise("bench", "-e", "8", stdout=closed, env=alone, code=-signal.SIGPIPE)


def test_wrong_results_are_counted_and_fail_the_run(bench, tmp_path):
    source, library = tmp_path / "spoiler.cpp", tmp_path / "spoiler.so"
    source.write_text(_SPOILER)
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-shared", "-fPIC"]
    command = [*compiler, f"-I{REPO / 'include'}", source, "-ldl", "-o", library]
    subprocess.run(command, check=True, timeout=PATIENCE)
    flags = ["-C", ",".join(MOVERS), "-b", "64K", "-e", "64K"]
    report = bench(*flags, code=1, env=environment(LD_PRELOAD=str(library)))
    assert {result["collective"] for result in report["results"] if result["wrong"]} == MOVERS
    assert {result["wrong"] for result in report["results"]} <= {1, 2}
    assert "FAILED" in report["stdout"]


def test_help():
    stdout = rankwise("bench", "--help").stdout
    assert stdout.count("--minbytes") == 1
    assert "--ranks" in stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ranks", "0"], "whole number from 1"),
        (["-x"], 'unknown flag "-x"'),
        (["--pin=1"], 'unknown flag "--pin=1"'),
        (["-b"], "-b needs a value"),
        (["-b", "8X"], '-b "8X": expected a size'),
        (["-e", "99999999999G"], "expected a size"),
        (["-b", "2K", "-e", "1K"], "above the last"),
        (["-f", "1"], "whole number from 2"),
        (["-n", "0"], "whole number from 1"),
        (["-d", "float7"], '-d "float7": expected int8'),
        (["-C", "all_reduce,"], "expected all_reduce"),
        (["-o", "bxor"], "bxor does not apply to float32"),
        (["-r", "2"], "below the number of ranks"),
        (["-b", "1", "-e", "2"], "needs a size of 4 bytes"),
    ],
)
def test_bad_flags(flags, message):
    assert rankwise("bench", *flags, code=2).stderr.count(message) == 1


def test_unwritable_json_fails_before_measuring(tmp_path):
    result = rankwise("bench", "--json", tmp_path / "absent" / "out.json", code=1)
    assert "cannot write" in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize("flags", [[], ["--in-place", "-r", "1", "--pin", "--no-rewrite"]])
def test_python_loop_repeats_the_cells(bench, tmp_path, flags):
    names = "all_reduce,reduce_scatter,broadcast,all_gather,all_to_all,ping_pong,barrier"
    cells = bench("--ranks", 3, "-C", names, "-b", "12", "-e", "1M", "-f", "64", *flags)["results"]
    script, output = REPO / "benchmarks/compare/sweep.py", tmp_path / "python.json"
    rankwise("run", "-n", 3, script, "rankwise", tmp_path / "results.json", "--json", output)
    results = json.loads(output.read_text())["results"]
    assert [(each["collective"], each["size"], each["wrong"]) for each in results] == [
        (each["collective"], each["size"], 0) for each in cells
    ]


def test_ratios_are_against_the_fastest_peer_and_show_losses():
    ratios = runpy.run_path(str(REPO / "benchmarks/compare/ratios.py"))

    def run(library, transport, small, large):
        cell = {"collective": "all_reduce", "type": "float32", "redop": "sum"}
        results = [{**cell, "size": 8, "time_us": small}, {**cell, "size": 1024, "time_us": large}]
        return ratios["Run"](library, transport, results)

    summary = ratios["summarise"](
        [
            *(run("rankwise", "shm", small, 10) for small in (0.1, 1, 50)),
            run("A", "first", 9, 40),
            run("A", "second", 8, 50),
            run("B", "first", 20, 5),
            run("shared", "shm", 0.01, 0.01),
        ]
    )
    assert [cell["ratio"] for cell in summary["cells"]] == [8, 0.5]
    assert [cell["transport"]["A"] for cell in summary["cells"]] == ["second", "first"]
    assert summary["geometric_means"]["all_reduce"] == pytest.approx(2)
    losses = [line for line in ratios["table"]("C++", summary) if "LOSS" in line]
    assert [line.split()[:2] for line in losses] == [["1", "KiB"]]


def test_the_plot_shows_the_ratios_of_its_json(tmp_path):
    source, picture = REPO / "docs" / "comparison.json", tmp_path / "plot.svg"
    command = [sys.executable, REPO / "benchmarks/compare/plot.py"]
    subprocess.run([*command, source, picture], check=True, timeout=PATIENCE)
    means = json.loads(source.read_text())["languages"]["C++"]["geometric_means"]
    for name in means.keys() - {"barrier", "all cells"}:
        title = f"{name}: {means[name]:.1f} times as fast"
        assert title in picture.read_text()
        assert title in source.with_suffix(".svg").read_text()

    (tmp_path / "other.json").write_text("{}")
    refused = subprocess.run(
        [*command, tmp_path / "other.json", picture], capture_output=True, text=True
    )
    assert (refused.returncode, "has no 'languages'" in refused.stderr) == (2, True)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_hop_admits_batches_at_that_distance(bench):
    [result] = bench("-e", "8", "--pin", "--hop", "0-2000000000")["results"]
    assert result["wrong"] == 0
    assert "--hop needs --pin" in rankwise("bench", "--hop", "0-180", code=2).stderr


def test_the_matching_benchmark_verifies_every_order():
    script = REPO / "benchmarks/compare/matching.py"
    stdout = rankwise("run", "-n", 3, script, "--count", 50, "--rounds", 1).stdout
    assert len(re.findall(r"^(?:receives|messages) wait: .* [\d.]+$", stdout, re.MULTILINE)) == 6


def test_the_comparison_sweeps_the_ranks_up_to_the_cores(monkeypatch):
    monkeypatch.syspath_prepend(REPO / "benchmarks/compare")
    counts_up_to = runpy.run_path(str(REPO / "benchmarks/compare/one_host.py"))["counts_up_to"]
    assert [counts_up_to(cores) for cores in (1, 2, 8)] == [[2], [2], [2, 4, 8]]
    assert counts_up_to(96) == [2, 4, 8, 16, 32, 64, 96]


def test_a_build_is_compared_with_another(tmp_path):
    command = [sys.executable, REPO / "benchmarks/compare/one_host.py", "--build-dir", BUILD]
    flags = ["-C", "all_reduce", "-e", "8", "-n", "5", "--rounds", "1", "--no-pin", "--ranks=2,3"]
    subprocess.run(
        [*command, "--against", BUILD, *flags, "--json", tmp_path / "times"],
        check=True,
        env=environment(),
    )
    times = json.loads((tmp_path / "times").read_text())
    [further] = times["further_ranks"]
    assert (times["ranks"], further["ranks"]) == (2, 3)
    for summary in (*times["languages"].values(), *further["languages"].values()):
        [cell] = summary["cells"]
        assert cell["ratio"] == cell["time_us"]["other"] / cell["time_us"]["rankwise"]
    refused = subprocess.run(
        [*command, "--against", tmp_path], capture_output=True, text=True, env=environment()
    )
    assert "is not a build" in refused.stderr
