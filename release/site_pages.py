"""Hooks for MkDocs that let the manual link to the rest of the repository, as its Markdown does.

The README becomes the first page. Any other file outside docs that a page links to becomes a page
under source, and so do the files that it links to in turn.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).resolve().parents[1]
_DOCS = _ROOT / "docs"
_LINK = re.compile(r"(?<=\]\()[^)#:]+(?=[)#])")
_LANGUAGES = {".py": "python", ".c": "c", ".cpp": "cpp", ".h": "cpp"}


def _address_of(path: Path) -> Path:
    """Returns where a file of the repository lies in the site."""
    if path == _ROOT / "README.md":
        return Path("index.md")
    if path.is_relative_to(_DOCS):
        return path.relative_to(_DOCS)
    name = path.name if path.suffix == ".md" else f"{path.name}.md"
    return Path("source", path.relative_to(_ROOT).with_name(name))


def _targets(path: Path) -> list[Path]:
    links = _LINK.findall(path.read_text()) if path.suffix == ".md" else []
    return [(path.parent / link).resolve() for link in links]


def _markdown_of(path: Path) -> str:
    text = path.read_text()
    if path.suffix != ".md":
        return f"# {path.relative_to(_ROOT)}\n\n````{_LANGUAGES.get(path.suffix, '')}\n{text}````\n"

    def relink(link: re.Match[str]) -> str:
        target = _address_of((path.parent / link[0]).resolve())
        return os.path.relpath(target, _address_of(path).parent)

    return re.sub(r"<!-- command: (\w+) -->", _describe_command, _LINK.sub(relink, text))


def _describe_command(marker: re.Match[str]) -> str:
    command = [sys.executable, "-m", "rankwise", marker[1], "--help"]
    usage = subprocess.check_output(command, text=True, env=os.environ | {"COLUMNS": "88"})
    module = _ROOT / "bindings" / "python" / "rankwise" / "_cli" / f"{marker[1]}.py"
    details = (ast.get_docstring(ast.parse(module.read_text())) or "").partition("\n\n")[2]
    return f"```text\n{usage}```\n\n{details}"


def on_files(files: Files, config: Any) -> Files:
    paths = [_ROOT / "README.md", *_DOCS.rglob("*.md")]
    for path in paths:
        paths += sorted({target for target in _targets(path) if target not in paths})
    for path in paths:
        if path.is_relative_to(_DOCS) and path.suffix != ".md":
            continue
        address = _address_of(path).as_posix()
        if plain := files.get_file_from_path(address):
            files.remove(plain)
        files.append(File.generated(config, address, content=_markdown_of(path)))
    return files
