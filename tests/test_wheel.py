"""A built wheel works outside the checkout."""

import subprocess
import sys

from real_parts import ROOT, needs_module

PROGRAM = """
from dataclasses import dataclass
import notebookflow as nf

@dataclass
class Number:
    value: int

@nf.transform
def doubled(number: Number) -> Number:
    return Number(2 * number.value)

archive = nf.Flow("doubling", nf.source("numbers", Number, [Number(1), Number(2)]) >> doubled).run()
print(nf.__file__)
print(archive.frame("doubled")["value"].tolist())
print("numbers -> doubled" in nf.draw(archive).source)
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_installs_and_runs_a_flow(tmp_path):
    needs_module("build")
    needs_module("hatchling")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT)
    [wheel] = (tmp_path / "dist").iterdir()
    # The dependencies are this environment's. A script's own folder comes first on the path, so the wheel's code runs.
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel)
    (site / "program.py").write_text(PROGRAM)

    assert python(site / "program.py").splitlines() == [str(site / "notebookflow" / "__init__.py"), "[2, 4]", "True"]
    assert (site / "notebookflow" / "py.typed").exists()
    installed = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert installed == {"notebookflow", "bin", "program.py"}
    assert [path.stem for path in (site / "bin").iterdir()] == ["notebookflow"]
