"""The docs' examples run, their links lead somewhere, and the site has every public name."""

import importlib.util
import re
import shutil

import pytest
from support import ROOT, require, require_module, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?P<skip><!-- not run -->\n)?```python\n(?P<code>.*?)^```$", re.M | re.S)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def script(text):
    """The page's examples as one program, each line at the number that it has on the page."""
    program = ""
    for block in BLOCK.finditer(text):
        if not block["skip"]:
            program += "\n" * (text.count("\n", 0, block.start("code")) - program.count("\n"))
            program += block["code"]
    return program


def test_script_keeps_line_numbers_and_leaves_out_marked_blocks():
    text = (
        "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n```python\nd\n```"
    )
    assert script(text) == "\na" + "\n" * 10 + "d\n"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if script(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    # In a process of its own, since an example may set the default backend or register one.
    path = tmp_path / f"{page.stem}_examples.py"
    path.write_text(program := script(page.read_text("utf-8")), "utf-8")
    if "import torch" in program:
        require(importlib.util.find_spec("torch"), "torch is not installed")
    result = run_python(path, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@every_page
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    targets = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_site_has_every_public_name_and_refuses_a_page_outside_its_navigation(tmp_path):
    require_module("mkdocstrings")
    docs, site = shutil.copytree(ROOT / "docs", tmp_path / "docs"), tmp_path / "site"
    (docs / "stray.md").write_text("# Stray")
    config = (ROOT / "mkdocs.yml").read_text("utf-8") + f"docs_dir: {docs}\n"
    result = run_python("-m", "mkdocs", "build", "-f", "-", "-d", site, input=config, cwd=ROOT)
    assert result.returncode != 0
    assert "stray.md" in result.stderr
    assert "Aborted with 1 warnings" in result.stdout + result.stderr

    pages = {
        page.stem: re.sub(r"<[^>]*>|&para;", " ", page.read_text("utf-8"))
        for page in (site / "reference").glob("*.html")
    }
    words = {name: set(re.findall(r"[-\w.]*\w", text)) for name, text in pages.items()}
    everywhere = set().union(*words.values())
    missing = []
    for line in (ROOT / "tests/public_api.txt").read_text().splitlines():
        name = line.partition("(")[0].split()[-1]
        owner, _, member = name.rpartition(".")
        if line.startswith("tensorlab "):
            found = name in words["command-line"]
        elif owner in pages and owner.islower():  # a name in a module
            found = name in words[owner]
        else:  # a member of a class; its operators and constructor have no entry of their own
            found = member.startswith("__") or member in everywhere
        missing += [] if found else [line]
    assert missing == []
    assert re.search(r"tl\.cosh\s+cosh\s*\(\s*x\s*\)\s+The hyperbolic cosine", pages["tl"])
    # An example is shown as code, where Markdown would take its prompt for a quotation.
    assert "<blockquote>" not in (site / "reference/tl.html").read_text("utf-8")
