"""The manual's examples run, and its links lead somewhere."""

import inspect
import json
import re
import subprocess
import sys

import pytest

import rankwise as rw
from command_line import PATIENCE, REPO, compiled, environment, rankwise
from manual import OTHER_PAGES, PAGES, examples


@pytest.mark.parametrize("source", examples("python"))
def test_python_example(source, tmp_path):
    assert "assert " in source
    script = tmp_path / "example.py"
    script.write_text(source)
    if "def test_" not in source:
        # The only warnings are those that a page shows.
        for line in rankwise("run", "-n", 4, script).stderr.splitlines():
            assert any(f"    {line}\n" in page.read_text() for page in PAGES)
        return
    command = [sys.executable, "-m", "pytest", "-q", script]
    subprocess.run(command, cwd=tmp_path, env=environment(), timeout=PATIENCE, check=True)


@pytest.mark.parametrize("source", examples("cpp"))
def test_cpp_example(source, tmp_path):
    assert rankwise("run", "-n", 4, compiled(source, tmp_path)).stderr == ""


@pytest.mark.parametrize("source", examples("c"))
def test_c_example(source, tmp_path):
    assert rankwise("run", "-n", 4, compiled(source, tmp_path, "c")).stderr == ""


@pytest.mark.parametrize(
    "page", [*PAGES, *OTHER_PAGES], ids=lambda page: str(page.relative_to(REPO))
)
def test_links(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def code_on(page):
    """What a page has between backticks, outside its examples."""
    prose = re.sub(r"```.*?```", "", (REPO / "docs" / page).read_text(), flags=re.DOTALL)
    return re.findall(r"`([^`]+)`", prose)


def test_the_table_of_collectives_has_the_real_parameters():
    checked = 0
    for code in code_on("python.md"):
        call = re.fullmatch(r"(rw\.)?(\w+)\(([a-z].*)\)", code)
        owners = [rw] if call and call[1] else [rw.Group, rw.Work, rw]
        for function in [getattr(o, call[2]) for o in owners if call and hasattr(o, call[2])][:1]:
            real = inspect.signature(function).parameters
            shown = [part.partition("=") for part in call[3].split(", ") if part != "*"]
            names = [name for name in real if name != "self"]
            assert [name for name, _, _ in shown] == names[: len(shown)], code
            assert all(eval(value) == real[name].default for name, _, value in shown if value), code
            checked += 1
    assert checked > 12


def test_the_reference_lists_every_header():
    headers = {path.name for path in (REPO / "include" / "rankwise").glob("*.h")}
    listed = set(code_on("reference/headers.md"))
    assert headers - listed == {"export.h", "rankwise.h"}


@pytest.mark.slow
def test_the_site_builds_and_its_search_finds_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path]
    subprocess.run(command, cwd=REPO, env=environment(), timeout=PATIENCE, check=True)
    entries = json.loads((tmp_path / "search" / "search_index.json").read_text())["docs"]
    found = {entry["location"].rpartition(".")[2] for entry in entries}
    members = [name for name in dir(rw.Group) + dir(rw.Work) if not name.startswith("_")]
    public = {*rw.__all__, *rw.rpc.__all__, *rw.elastic.__all__, *rw.testing.__all__, *members}
    assert public - found == set()


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}
