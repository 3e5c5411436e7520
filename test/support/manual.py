"""The manual's pages and the programs on them."""

import re

import pytest

from command_line import REPO

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]
OTHER_PAGES = [
    REPO / "CHANGELOG.md",
    REPO / "CONTRIBUTING.md",
    *sorted(REPO.glob("docs/reference/*.md")),
    *(
        page
        for top in ("benchmarks", "bindings", "csrc", "test")
        for page in sorted((REPO / top).rglob("README.md"))
    ),
]


def examples(language, *, on_gpus=False):
    found = [
        pytest.param(source, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, source in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        )
        if ("import cupy" in source) == on_gpus and page.stem != "pytorch"  # test/torch has it.
    ]
    assert found
    return found
