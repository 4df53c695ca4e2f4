"""Runs the Python blocks of the README and the docs: those of one page in order, in an interpreter of their own.

A block is passed over if it imports a package that is not installed, or if fusec finds no GPU or toolchain for it.
"""

import os
import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest

from fusec.errors import DeviceError
from tests.kits.runtime_kit import ROOT, run_python

BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
ALL_PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in ALL_PAGES if BLOCK.search(page.read_text("utf8"))]
PASSED_OVER = "passed over: "


def run_blocks(page):
    # torch.compile looks for a function's globals in the module that has their name.
    sys.modules["__main__"] = script = ModuleType("__main__")
    text, names = page.read_text("utf8"), vars(script)
    for block in BLOCK.finditer(text):
        lines_before = text.count("\n", 0, block.start(1))
        try:
            exec(compile("\n" * lines_before + textwrap.dedent(block[1]), page, "exec"), names)
        except (ModuleNotFoundError, DeviceError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name.startswith("fusec"):
                raise
            print(f"{PASSED_OVER}{page.name}:{lines_before}: {error}")


def passed_over(page, folder):
    output = run_python("-m", __name__, page, folder, FUSEC_CACHE_DIR=str(folder / "cache"), FUSEC_JIT="")
    return re.findall(f"{PASSED_OVER}(.*)", output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_examples_run(page, tmp_path):
    if reasons := passed_over(page, tmp_path):
        pytest.skip(f"the other blocks ran, but not {'; '.join(reasons)}")


def test_a_wrong_example_fails_at_its_line_even_after_one_that_is_passed_over(tmp_path):
    (page := tmp_path / "page.md").write_text("```python\nimport absent\n```\n\n```python\nimport fusec.absent\n```\n")
    with pytest.raises(AssertionError, match=r'page\.md", line 6'):
        passed_over(page, tmp_path)


def prose(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text("utf8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_to_files_and_headings():
    for page in ALL_PAGES:
        without_code = re.sub(r"`[^`]*`", "", prose(page))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code):
            target = page.parent / path if path else page
            assert target.exists(), f"{page} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page} links to {path}#{anchor}"


def test_the_files_that_the_architecture_names_exist():
    files = [path.as_posix() for folder in ("fusec", "tests", "benchmarks") for path in (ROOT / folder).rglob("*")]
    for page in ROOT.glob("docs/architecture/*.md"):
        for name in re.findall(r"`([\w/]+(?:\.py|\.ll|/))`", prose(page)):
            assert any(f"/{name}" in f"{file}/" for file in files), f"{page} names {name}"


if __name__ == "__main__":
    os.chdir(sys.argv[2])  # examples may write files
    run_blocks(Path(sys.argv[1]))
