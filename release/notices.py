"""Adds to a repaired wheel the licence notices of what it bundles, from the packages they came in.

No notice is kept in the repository, where it could fall behind the library.
"""

import hashlib
import importlib.metadata
import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

COMMON_LICENCES = Path("/usr/share/common-licenses")
HEADING = """\
The libraries in rankwise.libs come from the packages below. Only their names and search paths were
changed. They are linked dynamically, so you may replace any of them with a build of your own.
Each package's notice is in the folder of its name, and the licences that Debian's cite are in
common. `apt-get source NAME=VERSION` fetches the source of one of those.
pybind11 is compiled into the extension module, and parts of GCC's libstdc++ into all binaries.

"""


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def unpack(wheel: Path, folder: Path) -> Path:
    output_of(sys.executable, "-m", "wheel", "unpack", "--dest", folder, wheel)
    [root] = folder.iterdir()
    return root


def pack(root: Path, folder: Path) -> Path:
    folder.mkdir(parents=True)
    output_of(sys.executable, "-m", "wheel", "pack", "--dest-dir", folder, root)
    [wheel] = folder.iterdir()
    return wheel


def copy(notice: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(notice, folder / notice.name)


def copy_from_conda(prefix: Path, file: str, folder: Path) -> str:
    """Copies the notice of the package that has that file, and describes the package."""
    records = (json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json"))
    record = next(each for each in records if file in each["files"])
    licences = Path(record["link"]["source"], "info", "licenses")
    shutil.copytree(licences, folder / record["name"], dirs_exist_ok=True)
    return "package {name} {version} ({build}) of conda-forge".format(**record)


def copy_from_debian(name: str, folder: Path) -> str:
    try:
        owner = output_of("dpkg-query", "--search", f"*/{name}").partition(": ")[0]
    except (OSError, subprocess.CalledProcessError):
        sys.exit(f"{name} is from no conda or Debian package, so its licence notice is unknown")
    fields = "${Package} ${source:Package}=${source:Version}"
    package, source = output_of("dpkg-query", "-Wf", fields, owner).split()
    notice = Path("/usr/share/doc", package, "copyright")
    copy(notice, folder / package)
    for cited in re.findall(r"common-licenses/([\w.-]*\w)", notice.read_text()):
        copy(COMMON_LICENCES / cited, folder / "common")
    return (
        f"package {package} of {platform.freedesktop_os_release()['PRETTY_NAME']}, source {source}"
    )


def copy_notice(library: str, prefixes: Sequence[Path], folder: Path) -> str:
    """auditwheel has added the start of the original's SHA-256 to the library's name."""
    [(stem, digest, suffix)] = re.findall(r"^(.*)-([0-9a-f]{8})(\..*)", library)
    for prefix in prefixes:
        original = prefix / "lib" / (stem + suffix)
        if original.exists() and hashlib.sha256(original.read_bytes()).hexdigest()[:8] == digest:
            return copy_from_conda(prefix, f"lib/{original.name}", folder)
    return copy_from_debian(stem + suffix, folder)


def add_to(wheel: Path, prefixes: Sequence[Path] = ()) -> None:
    """Rewrites the wheel. `prefixes` are the conda environments that it was built with."""
    with tempfile.TemporaryDirectory() as scratch:
        root = unpack(wheel, Path(scratch, "unpacked"))
        [metadata] = root.glob("*.dist-info")
        folder = metadata / "licenses" / "bundled"
        index = HEADING
        for library in sorted(path.name for path in root.glob("*.libs/*")):
            index += f"{library}: {copy_notice(library, prefixes, folder)}\n"
        for prefix in prefixes:
            for exception in prefix.glob("share/licenses/libstdc++/*"):
                copy(exception, folder / "libstdc++")
        files = importlib.metadata.files("pybind11") or []
        [licence] = [file for file in files if file.name == "LICENSE"]
        copy(Path(licence.locate()), folder / "pybind11")
        (folder / "README").write_text(index)
        shutil.copyfile(pack(root, Path(scratch, "packed")), wheel)
