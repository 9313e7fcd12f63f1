"""The Python in the README and docs/ really runs, and their links lead somewhere."""

import re
import subprocess
import sys

import pytest
from real_parts import ROOT

PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
LOCAL_LINK = re.compile(r"\]\((?!\w+:)([^)#]+)")
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.mark.parametrize("page", [page for page in PAGES if PYTHON_BLOCK.search(PAGES[page])], ids=lambda p: p.name)
def test_the_python_blocks_run_in_order(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(PYTHON_BLOCK.findall(PAGES[page])), encoding="utf-8")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_links_lead_somewhere():
    targets = [page.parent / link for page, text in PAGES.items() for link in LOCAL_LINK.findall(text)]
    assert targets
    assert [target for target in targets if not target.exists()] == []
