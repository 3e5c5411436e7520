"""The quick run lints whatever has changed, and needs no history to know what that is."""

import json
import subprocess
import sys

from command_line import REPO

CLEAN = "inline int* nothing() { return nullptr; }\n"


def test_only_changed_files_are_checked_and_a_failure_is_never_recorded(tmp_path):
    def run(*flags):
        command = [sys.executable, REPO / "test" / "tidy.py", tmp_path, "--root", tmp_path, *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        return result.returncode, result.stdout.partition("clang-tidy: ")[2].splitlines()[0]

    for folder in ("csrc", "test", "Unity"):
        (tmp_path / folder).mkdir()
    files = {
        ".clang-tidy": (REPO / ".clang-tidy").read_text(),
        "test/tidy.lock": "",
        "csrc/inner.h": CLEAN,
        "csrc/outer.h": '#include "inner.h"\n',
        "csrc/a.cpp": '#include "outer.h"\n',
        "csrc/b.cpp": "",
        "Unity/all.cxx": "".join(f'#include "{tmp_path}/csrc/{name}.cpp"\n' for name in "ab"),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    unit = str(tmp_path / "Unity" / "all.cxx")
    entry = {"directory": str(tmp_path), "file": unit, "command": f"c++ -std=c++20 -c {unit}"}
    (tmp_path / "compile_commands.json").write_text(json.dumps([entry]))

    assert run() == (0, "0 of 2 sources failed")
    assert run() == (0, "0 of 0 sources failed")
    assert run("--all") == (0, "0 of 2 sources failed")
    (tmp_path / "csrc/inner.h").write_text(CLEAN.replace("nullptr", "0"))
    assert [run(), run()] == [(1, "1 of 1 sources failed")] * 2
    (tmp_path / "csrc/inner.h").write_text(CLEAN)
    assert run() == (0, "0 of 1 sources failed")
