"""The Python in the README and docs/ really runs, and their links lead somewhere."""

import inspect
import re
import subprocess
import sys

import pytest
from real_parts import ROOT

import notebookflow as nf

PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
LOCAL_LINK = re.compile(r"\]\((?!\w+:)([^)#]+)")
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.mark.parametrize("page", [page for page in PAGES if PYTHON_BLOCK.search(PAGES[page])], ids=lambda p: p.name)
def test_the_python_blocks_run_in_order(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(PYTHON_BLOCK.findall(PAGES[page])), encoding="utf-8")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_testing_page_passes_its_own_tests(tmp_path):
    code = "\n".join(PYTHON_BLOCK.findall(PAGES[ROOT / "docs" / "testing.md"]))
    (tmp_path / "test_page.py").write_text(code, encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "test_page.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert f" {code.count('def test_')} passed in " in done.stdout, done.stdout
    assert not (tmp_path / "journals").exists()


def test_the_reference_has_every_public_name_and_no_other():
    named = set(re.findall(r"\bnf\.((?:ai\.)?\w+)", PAGES[ROOT / "docs" / "api.md"]))
    assert named == {*nf.__all__, *(f"ai.{name}" for name in nf.ai.__all__)}


def test_the_reference_gives_only_real_parameters():
    owners = {"nf": nf, "nf.ai": nf.ai, "flow": nf.Flow, "run": nf.Run, "archive": nf.Archive}
    calls = re.findall(r"`@?(nf|nf\.ai|flow|run|archive)\.(\w+)\(([^`]*)\)`", PAGES[ROOT / "docs" / "api.md"])
    assert calls
    for owner, name, arguments in calls:
        given = set(re.findall(r"(?:^|, )\**(\w+)", arguments))
        assert given <= set(inspect.signature(getattr(owners[owner], name)).parameters), f"{owner}.{name}"


def test_the_readme_lists_every_page_and_notebook():
    linked = {ROOT / link for link in LOCAL_LINK.findall(PAGES[ROOT / "README.md"])}
    assert {*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")} - linked == set()


def test_links_lead_somewhere():
    targets = [page.parent / link for page, text in PAGES.items() for link in LOCAL_LINK.findall(text)]
    assert targets
    assert [target for target in targets if not target.exists()] == []
