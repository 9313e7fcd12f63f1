import subprocess

import pytest
from children import python
from scripted import Note, joined
from typer.testing import CliRunner

import notebookflow as nf
from notebookflow.cli.archives import app

UNRULY = "\x1b[2J[bold]\x9b\n"
SPELLED = r"\x1b[2J[bold]\x9b\n"


def call(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.output.replace("\n", "").isprintable()
    return result.exit_code, result.output


def run_of(folder, *texts):
    return (
        nf.Flow("notes", nf.source("notes", Note, [Note(text=t) for t in texts]) >> joined, journals=folder).run().path
    )


@pytest.fixture
def archive(tmp_path):
    return run_of(tmp_path / "journals", "a", UNRULY, "c")


def test_runs_show_and_trace_print_events_as_text(archive, tmp_path):
    assert str(archive) in call("runs", tmp_path / "journals")[1]
    assert "completed, 3 source events" in call("show", tmp_path / "journals")[1]
    shown = call("show", archive, "notes", "--start", 1, "--limit", 1)[1]
    assert shown == f"seq  text\n1    {SPELLED}\nand 1 more: --limit 0 prints all\n"
    assert call("trace", archive, "joined", 1, "--to", "notes")[1] == f"seq  text\n0    a\n1    {SPELLED}\n"
    assert SPELLED in call("trace", archive, "joined", 1)[1]
    assert "joined" in call("trace", archive, "notes", 1, "--forward")[1]


def test_version_needs_no_command():
    assert call("--version") == (0, f"notebookflow {nf.__version__}\n")


def test_diff_exits_with_3_on_a_difference(archive, tmp_path):
    assert call("diff", archive, archive)[0] == 0
    code, out = call("diff", archive, run_of(tmp_path / "other", "a", "b", "c"))
    assert code == 3 and f"notes: seq 1, text: '{SPELLED}' -> 'b'" in out


def test_export_and_check(archive, tmp_path):
    assert call("export", archive, tmp_path / "out", "--format", "jsonl")[0] == 0
    assert len((tmp_path / "out/notes.jsonl").read_bytes().splitlines()) == 3
    assert call("export", archive, tmp_path / "out", "--format", "jsonl")[0] == 2
    assert call("check", archive)[0] == 0
    journal = next(archive.glob("notes.*.arrows"))
    journal.write_bytes(journal.read_bytes().replace(b"bold", b"bald"))
    code, out = call("check", archive)
    assert code == 2 and journal.name in out


def test_a_mistake_is_one_line(archive, tmp_path):
    for arguments in [
        ("show", archive, "nope"),
        ("show", tmp_path / "nope"),
        ("trace", archive, "notes", 99),
        ("export", archive, tmp_path / "out", "--format", "nope"),
    ]:
        code, out = call(*arguments)
        assert code == 2 and out.startswith("Error: ") and out.count("\n") == 1


def test_help_loads_nothing_heavy():
    with python(
        "-X", "importtime", "-m", "notebookflow", "--help", stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        out, imports = child.communicate()
    assert "export" in out and "typer" in imports
    assert not {"pandas", "duckdb", "uvicorn", "rich"} & set(imports.split())
