"""Runs clang-tidy on the C and C++ files that have changed since they last passed, or on all.

tidy.lock has a digest of each file as it last passed. It is committed, so a fresh clone knows what
has changed without any history. A changed header is checked through one source that includes it.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("benchmarks", "bindings", "csrc", "examples", "include", "test")
_INCLUDE = re.compile(r'^#include [<"](.+)[>"]', re.MULTILINE)


def compile_commands(build):
    """The build's commands for each source of the project, as if it were compiled alone."""
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        unit = Path(entry["file"])
        sources = _INCLUDE.findall(unit.read_text()) if unit.parent.name == "Unity" else [unit]
        for source in map(Path, sources):
            command = entry["command"].replace(str(unit), str(source))
            own = {**entry, "file": str(source), "command": re.sub(r" --param=\S+", "", command)}
            commands.setdefault(source.resolve(), []).append(own)
    return commands


def source_that_includes(header, includes, sources):
    """The nearest one, and the header's own source if it has one. None if the build has none."""
    seen = nearest = {header}
    while nearest:
        if found := nearest & sources:
            return min(found, key=lambda source: (source.stem != header.stem, source))
        nearest = {file for file, included in includes.items() if included & nearest} - seen
        seen = seen | nearest
    return None


def included_by(file, root):
    names = _INCLUDE.findall(file.read_text())
    folders = (file.parent, root / "csrc", root / "include", root / "test/cpp", root / "benchmarks")
    return {(folder / name).resolve() for name in names for folder in folders}


def complaints_about(entry):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(json.dumps([entry]))
        command = ["clang-tidy", "--quiet", "-p", folder, entry["file"]]
        result = subprocess.run(command, capture_output=True, text=True)
    return f"{entry['file']}\n{result.stdout}{result.stderr}" if result.returncode != 0 else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build directory")
    parser.add_argument("--all", action="store_true", help="also check the unchanged files")
    parser.add_argument("--root", type=Path, default=ROOT, help=argparse.SUPPRESS)
    options = parser.parse_args()
    root = options.root.resolve()
    lock = root / "test" / "tidy.lock"
    commands = compile_commands(options.build.resolve())

    found = (path for folder in FOLDERS for path in (root / folder).rglob("*"))
    files = sorted(path for path in found if path.suffix in (".c", ".cpp", ".h"))
    settings = (root / ".clang-tidy").read_bytes()
    digests = {file: hashlib.sha256(settings + file.read_bytes()).hexdigest() for file in files}
    lines = {file: f"{file.relative_to(root)} {digests[file][:16]}\n" for file in files}
    passed = set(lock.read_text().splitlines(keepends=True))
    includes = {file: included_by(file, root) for file in files}
    checked_by = {
        file: source_that_includes(file, includes, commands.keys())
        for file in files
        if options.all or lines[file] not in passed
    }

    sources = sorted(set(filter(None, checked_by.values())))
    entries = [(source, entry) for source in sources for entry in commands[source]]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        complaints = list(pool.map(complaints_about, (entry for _, entry in entries)))
    failed = {source for (source, _), text in zip(entries, complaints, strict=True) if text}
    print(*filter(None, complaints), sep="\n", end="")
    print(f"clang-tidy: {len(failed)} of {len(sources)} sources failed")

    # A file that this build does not compile has not passed, and waits for a build that does.
    unproven = {file for file, source in checked_by.items() if source is None or source in failed}
    record = [lines[file] for file in files if file not in unproven]
    if set(record) != passed:
        lock.write_text("".join(record))
        print("test/tidy.lock has changed. Commit it, or the next fresh clone does this again.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
