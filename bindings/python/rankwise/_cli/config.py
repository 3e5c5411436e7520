"""`rankwise config`: prints where the package keeps what a C++ build needs."""

import argparse
from pathlib import Path

from rankwise._launch.errors import NOT_FOUND, CommandError

_FOLDERS = {
    "cmake-dir": ("lib/cmake/rankwise", "the CMake package, for -Drankwise_DIR"),
    "pkg-config-dir": ("lib/pkgconfig", "rankwise.pc, for PKG_CONFIG_PATH"),
    "include-dir": ("include", "the headers"),
    "lib-dir": ("lib", "the shared library"),
}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rankwise config",
        description="Prints the folder of one of these, or without a flag those of all.",
        allow_abbrev=False,
    )
    flags = parser.add_mutually_exclusive_group()
    for name, (_, what) in _FOLDERS.items():
        flags.add_argument(f"--{name}", dest="name", action="store_const", const=name, help=what)
    chosen = parser.parse_args(arguments).name

    package = Path(__file__).parents[1]
    if not (package / "include").is_dir():
        problem = f"{package} has no headers, since it is a build tree. Install it with pip"
        raise CommandError(problem, NOT_FOUND)
    for name, (folder, _) in _FOLDERS.items():
        if chosen in (None, name):
            print(f"{'' if chosen else name.ljust(16)}{package / folder}")
    return 0
