"""Runs clang-tidy on every source of a build, except those that passed and have not changed since.

usage: tidy.py BUILD_DIR
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def output(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def check(build, entry, settings):
    """Returns clang-tidy's complaints about one compile command."""
    command = entry["command"]
    # Clang cannot read GCC's precompiled header, and needs none.
    command = re.sub(r" -Winvalid-pch| -include \S+cmake_pch\.hxx", "", command)
    target = re.search(r" -o (\S+)", command)[1]
    inputs = output("ninja", "-C", build, "-t", "deps", target).splitlines()[1:]
    digest = hashlib.sha256((settings + command).encode())
    for name in filter(None, map(str.strip, inputs)):
        digest.update((build / name).read_bytes())

    directory = build / "tidy" / digest.hexdigest()
    if (directory / "passed").exists():
        return ""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "compile_commands.json").write_text(json.dumps([{**entry, "command": command}]))
    tidy = ["clang-tidy", "--quiet", "-p", directory, entry["file"]]
    result = subprocess.run(tidy, capture_output=True, text=True)
    if result.returncode != 0:
        return f"{entry['file']}\n{result.stdout}{result.stderr}"
    (directory / "passed").touch()
    return ""


def main():
    build = Path(sys.argv[1]).resolve()
    entries = json.loads((build / "compile_commands.json").read_text())
    entries = [entry for entry in entries if build not in Path(entry["file"]).parents]
    settings = output("clang-tidy", "--version") + (ROOT / ".clang-tidy").read_text()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        complaints = list(filter(None, pool.map(lambda e: check(build, e, settings), entries)))
    print(*complaints, f"clang-tidy: {len(complaints)} of {len(entries)} files failed", sep="\n")
    return 1 if complaints else 0


if __name__ == "__main__":
    sys.exit(main())
