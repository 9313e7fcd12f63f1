"""docs/guarantees.md backs each promise with tests that exist."""

import re

from real_parts import ROOT

PAGE = (ROOT / "docs" / "guarantees.md").read_text(encoding="utf-8")
NAMED_TEST = re.compile(r"`([\w/]+\.py)::(\w+)`")


def test_the_tests_that_it_names_exist():
    named = NAMED_TEST.findall(PAGE)
    assert len(named) == PAGE.count("::") > 0
    sources = {file: (ROOT / "tests" / file).read_text(encoding="utf-8") for file, _ in named}
    assert [(file, test) for file, test in named if f"\ndef {test}(" not in sources[file]] == []


def test_every_promise_names_a_test():
    tables = re.findall(r"^\| Promise .*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    assert tables
    assert [row for table in tables for row in table.splitlines() if not NAMED_TEST.search(row)] == []
