"""The manual's examples run, and its links lead somewhere."""

import inspect
import re

import pytest

import rankwise as rw
from command_line import REPO, compiled, rankwise
from manual import PAGES, examples


@pytest.mark.parametrize("source", examples("python"))
def test_python_example(source, tmp_path):
    assert "assert " in source
    script = tmp_path / "example.py"
    script.write_text(source)
    assert rankwise("run", "-n", 4, script).stderr == ""


@pytest.mark.parametrize("source", examples("cpp"))
def test_cpp_example(source, tmp_path):
    assert rankwise("run", "-n", 4, compiled(source, tmp_path)).stderr == ""


@pytest.mark.parametrize("page", [*PAGES, REPO / "CHANGELOG.md"], ids=lambda page: page.stem)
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


def words_on(page):
    return set(re.findall(r"\w+", " ".join(code_on(page))))


def test_the_python_reference_has_every_public_name():
    members = [name for name in dir(rw.Group) + dir(rw.Work) if not name.startswith("_")]
    assert {*rw.__all__, *rw.rpc.__all__, *members} - words_on("python.md") == set()


def test_the_python_reference_has_the_real_parameters():
    checked = 0
    for code in code_on("python.md"):
        call = re.fullmatch(r"(rw\.)?(\w+)\((.+)\)", code)
        owners = [rw] if call and call[1] else [rw.Group, rw.Work, rw]
        for function in [getattr(o, call[2]) for o in owners if call and hasattr(o, call[2])][:1]:
            real = inspect.signature(function).parameters
            shown = [part.partition("=") for part in call[3].split(", ") if part != "*"]
            names = [name for name in real if name != "self"]
            assert [name for name, _, _ in shown] == names[: len(shown)], code
            assert all(eval(value) == real[name].default for name, _, value in shown if value), code
            checked += 1
    assert checked > 25


def test_the_cpp_reference_has_every_exported_name():
    headers = "".join(path.read_text() for path in (REPO / "include" / "rankwise").glob("*.h"))
    types = re.findall(r"^(?:class RANKWISE_API|struct|enum class) (\w+) [:{f]", headers, re.M)
    functions = re.findall(r"^(?:RANKWISE_API|inline) .*?(\w+)\(", headers, re.M)
    assert {*types, *functions} - words_on("cpp.md") == {"call_native"}  # A helper of python.h.


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}
