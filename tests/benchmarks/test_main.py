import sys

import pytest

from benchmarks import suites
from benchmarks.__main__ import main


@pytest.fixture
def add_suite(tmp_path, monkeypatch):
    monkeypatch.setattr(suites, "__path__", [str(tmp_path)])

    def add(name, statement):
        (tmp_path / f"{name}.py").write_text(f"from benchmarks.report import *\ndef run(quick):\n    {statement}\n")

    yield add
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(f"{suites.__name__}.{path.stem}", None)


@pytest.mark.parametrize(
    ("ratio", "status", "cells"),
    [
        ("6, 2, 's', AtLeast(2), AtLeast(3)", 0, "6 s | 2 s | 3.00x | at least 2x; goal 3x | met; goal met"),
        ("4, 2, 's', AtLeast(2), AtLeast(3)", 0, "2.00x | at least 2x; goal 3x | met; goal not reached"),
        ("3, 2, 's', AtLeast(2)", 1, "1.50x | at least 2x | MISSED"),
        ("11, 10, 's', AtMost(1.2)", 0, "1.10x | at most 1.2x | met"),
        ("13, 10, 's', AtMost(1.2)", 1, "1.30x | at most 1.2x | MISSED"),
        ("1, 2000, 's'", 0, "1 s | 2,000 s | 0.00x |  | "),
    ],
)
def test_only_a_missed_target_fails_the_run(add_suite, capsys, ratio, status, cells):
    add_suite("sample", f"yield Ratio('one', {ratio})")
    assert main([]) == status
    assert capsys.readouterr().out.endswith(f"| {cells} |\n")


def test_a_broken_suite_fails_the_run_and_the_others_still_report(add_suite, capsys):
    add_suite("broken", "raise ValueError('no input')")
    add_suite("sound", "yield Ratio('one', 1, 1, 's')")
    assert main([]) == 1
    output = capsys.readouterr()
    assert "| sound | one |" in output.out
    assert "FAILED in broken" in output.err and "no input" in output.err
    assert main(["sound"]) == 0


def test_an_unknown_suite_is_refused_with_the_choices(capsys):
    with pytest.raises(SystemExit):
        main(["speed"])
    assert "throughput" in capsys.readouterr().err
