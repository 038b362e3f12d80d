"""The manual's Python snippets run as pasted, its links resolve, and the reference is current."""

import re
from pathlib import Path

import pytest

from daskdep.cli.reference import render_reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def extract_code_blocks(page, languages=None):
    text = page.read_text(encoding="utf-8")
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [code for language, code in blocks if languages is None or language in languages]


@every_page
def test_python_snippets_run(page, tmp_path, monkeypatch, request):
    """Each snippet runs in an empty namespace. `data/` holds the public data sets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    snippets = extract_code_blocks(page, ["python"])
    if any("data/" in code for code in snippets):
        (tmp_path / "data").symlink_to(request.getfixturevalue("shared_data"))
    for number, code in enumerate(snippets, start=1):
        exec(compile(code, f"{page.name}, snippet {number}", "exec"), {"__name__": "__main__"})


@every_page
def test_every_code_block_has_a_tested_language(page):
    assert extract_code_blocks(page, ["python", "sh", "toml"]) == extract_code_blocks(page)


@every_page
def test_relative_links_resolve(page):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
        assert "://" in target or (page.parent / target).exists(), target


def test_reference_is_current():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    is_current = reference == render_reference() + "\n"
    assert is_current, "Run `make generate`."
