"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from command_line import compiled, rankwise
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/(\w+\.md)\)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}
