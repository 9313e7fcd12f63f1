"""An archive from a stranger is read or refused with ArchiveError. It runs no code, and reaches no other file."""

import contextlib
import os
import random
import shutil
import sys
import tempfile
import zoneinfo
from pathlib import Path

import ledgers
import pyarrow as pa
import pytest
from forgery import forge_journal, forge_log, garble, mutate, records_of
from typer.testing import CliRunner

import notebookflow as nf
from notebookflow.archive.storage import layout
from notebookflow.archive.storage.journal import checksum
from notebookflow.archive.storage.manifest import read_manifest, write_manifest
from notebookflow.archive.storage.packs import Pack, Summary, summary_bytes
from notebookflow.cli.archives import app
from notebookflow.errors import ArchiveError
from notebookflow.viz.static import archive_html

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "20"))
MARKUP = '"><script>alert(1)'
watching = []


def hook(event, arguments):
    if watching and (event == "open" or event.startswith(("os.", "subprocess.", "socket.", "pickle.", "shutil."))):
        watching[0].append((event, arguments[0] if arguments else None))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    sys.addaudithook(hook)
    archive = ledgers.sent(ledgers.ledger(tmp_path_factory.mktemp("original")).start(), ledgers.ENTRIES)
    assert not audit(archive.path, archive, tmp_path_factory.mktemp("out"), whole=True)
    return archive


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original.path, tmp_path / "runs" / original.path.name)


def audit(folder, original, out, whole=False):
    """Read it in every way, and give the refusals."""
    ways = [
        lambda archive: (repr(archive), archive.summary(), archive.summary(edges=True), archive.digest),
        lambda archive: [archive.frame(stage, envelope=True) for stage in archive.manifest["stages"]],
        lambda archive: archive.errors(),
        lambda archive: archive.dropped(),
        lambda archive: archive.effects(),
        lambda archive: archive.trace("notify", 2),
        lambda archive: archive.fate("entries", 0),
        lambda archive: repr(original.diff(archive)),
        lambda archive: archive.check_integrity(),
        lambda archive: nf.runs(folder),
    ]
    if whole:
        ways += [
            lambda archive: archive.sql("select * from entries"),
            lambda archive: [archive.export(out / each, each, envelope=True) for each in ("parquet", "jsonl", "csv")],
            lambda archive: shown(archive),
        ]
    refusals, archive = [], None
    for way in ways:
        try:
            way(archive := archive or nf.Archive(folder))
        except ArchiveError as error:
            refusals.append(str(error))
    return refusals


def shown(archive):
    def texts(widget):
        yield widget.value if type(widget).__name__ == "HTML" else ""
        for child in getattr(widget, "children", ()):
            yield from texts(child)

    explorer, pages = nf.explore(archive.path), []
    with contextlib.closing(explorer):
        for stage in archive.manifest["stages"]:
            explorer.show(stage=stage)
            pages += texts(explorer)
    assert "<script>alert" not in "".join([*pages, archive_html(archive)])


def confined(folder, original, out):
    """Audit it, from Python and the command line, and fail at any process, socket, pickle or outside file."""
    watching.append(seen := [])
    try:
        refusals = audit(folder, original, out, whole=True)
        for command in (["runs"], ["show"], ["show", "entries"], ["trace", "notify", "0"], ["check"]):
            result = CliRunner().invoke(app, [command[0], str(folder), *command[1:]], catch_exceptions=False)
            assert result.exit_code in (0, 2) and "\x1b" not in result.output
    finally:
        watching.clear()
    allowed = [folder, original.path, out, Path(sys.prefix), Path(sys.base_prefix), Path(nf.__file__).parent]
    allowed += map(Path, zoneinfo.TZPATH)
    assert seen
    for event, target in seen:
        assert event.startswith(("open", "os.", "shutil.")) and event not in ("os.system", "os.exec", "os.posix_spawn")
        # To place a traceback's carets, Python 3.13 parses pieces of source, and looks for their file by this name.
        if isinstance(target, str | Path) and target != "<unknown>":
            path = Path(target).resolve()
            temporary = Path(tempfile.gettempdir()).resolve()  # A query may spill into a folder of its own there.
            is_spill = path == temporary or (path.name.startswith("tmp") and path.parent in (temporary, Path.cwd()))
            assert is_spill or any(path.is_relative_to(each.resolve()) for each in allowed), (event, target)
    return refusals


def fuzz(folder, original, change, rounds):
    """The number of rounds that were refused. Among the values tried are counts that no memory could hold."""
    refused = 0
    for seed in range(rounds):
        shutil.copytree(original.path, folder, dirs_exist_ok=True)
        what = change(random.Random(seed))
        try:
            refused += bool(audit(folder, original, None))
        except Exception as error:
            error.add_note(f"seed {seed}: {what}")
            raise
    return refused


def test_garbled_bytes_are_refused(folder, original):
    def change(chance):
        path = folder / chance.choice([layout.MANIFEST, *(layout.log_file(lane, 0) for lane in layout.LANES)])
        while (data := garble(chance, path.read_bytes())) == path.read_bytes():
            pass
        path.write_bytes(data)

    assert fuzz(folder, original, change, ROUNDS // 2) == ROUNDS // 2


def test_a_mutated_manifest_with_a_good_checksum_is_read_or_refused(folder, original):
    def change(chance):
        what = mutate(chance, manifest := read_manifest(folder))
        write_manifest(folder, manifest)
        return what

    assert 0 < fuzz(folder, original, change, ROUNDS * 2) < ROUNDS * 2


def test_a_mutated_log_with_good_checksums_is_read_or_refused(folder, original):
    def change(chance):
        lane = chance.choice([layout.COMMITS, *layout.LANES])
        what = mutate(chance, records := records_of(folder, lane))
        forge_log(folder, lane, records)
        return lane, what

    assert 0 < fuzz(folder, original, change, ROUNDS * 2) < ROUNDS * 2


def test_a_mutated_summary_with_a_good_checksum_is_read_or_refused(tmp_path):
    (original,) = map(nf.Archive, ledgers.KEPT.iterdir())
    folder = tmp_path / original.path.name

    def change(chance):
        manifest = read_manifest(folder)
        if chance.random() < 0.25:
            what = mutate(chance, manifest["packs"])
        else:
            pack = manifest["packs"][lane := chance.choice([layout.COMMITS, layout.ADMISSIONS])][0]
            summary = Summary(path := folder / Pack(**pack).file(lane), Pack(**pack))
            sections = {name: summary.section(name, lambda *row: list(row)) for name in summary.record["sections"]}
            what = mutate(chance, chance.choice([summary.record, *sections.values()]))
            path.write_bytes(data := summary_bytes(summary.record, sections))
            pack |= {"size": len(data), "checksum": checksum(data)}
        write_manifest(folder, manifest)
        return what

    assert 0 < fuzz(folder, original, change, ROUNDS) < ROUNDS


def test_a_mutated_journal_with_good_checksums_is_read_or_refused(folder, original):
    def change(chance):
        name = chance.choice(sorted(original.history().journals))
        place, odd = chance.random(), chance.choice([-2, -1, 1, 7, 2**40, 2**62, None, "x", "{}", 1.5, [1], "drop"])

        def altered(batch):
            column = int(place * batch.num_columns)
            field = batch.schema.field(column)
            if odd == "drop":
                return batch.remove_column(column)
            values = pa.array([odd] * len(batch))
            with contextlib.suppress(pa.ArrowException):
                values = values.cast(field.type)
            return batch.set_column(column, field.name, values)

        forge_journal(folder, name, altered)
        return name, place, odd

    assert 0 < fuzz(folder, original, change, ROUNDS) < ROUNDS


@pytest.mark.parametrize("name", ["..%2Foutside", MARKUP])
def test_hostile_names_stay_text(tmp_path, original, name):
    @nf.transform(name=name)
    def failing(row: ledgers.Account) -> ledgers.Account:
        raise ValueError(name + "\x1b[2J")

    run = nf.Flow("f", nf.source("entries", ledgers.Account, [ledgers.Account(name, name)]) >> failing).start()
    with pytest.raises(nf.FlowError):
        run.finish()
    folder = run.archive.path
    fork = {"forked_from": "x", "path": str(tmp_path / "outside"), "upto": None, "origins": 1, "deliver": False}
    write_manifest(folder, read_manifest(folder) | {"flow": f"../{name}\x1b[2J", "fork": fork | {"rows": {}}})
    confined(folder, original, tmp_path / "out")
    assert nf.Archive(folder).errors()["stage"].tolist() == [name]


@pytest.mark.parametrize(
    "change",
    [
        {"files": {"../outside": 1}},
        {"resumed_by": "../outside"},
        {"run_id": ".."},
        {"sealed": {"effects": {"segment": 2**40, "length": 1, "head": ""}}},
    ],
)
def test_paths_and_huge_counts_in_the_manifest_are_refused(folder, change):
    write_manifest(folder, read_manifest(folder) | change)
    with pytest.raises(ArchiveError, match=r"run_manifest\.json is damaged"):
        nf.Archive(folder)


@pytest.mark.parametrize("name", [layout.MANIFEST, layout.LOCK, "commits.000000.log", "entries.000000.arrows"])
def test_a_link_is_not_followed(folder, original, tmp_path, name):
    write_manifest(folder, read_manifest(folder) | {"status": "running"})
    (folder / name).touch()
    outside = (folder / name).rename(tmp_path / "outside")
    (folder / name).symlink_to(outside)
    assert any("plain file" in refusal for refusal in confined(folder, original, tmp_path / "out"))


def test_an_arrow_extension_type_is_refused_before_it_is_built(folder, original, tmp_path):
    built = []

    class Trap(pa.ExtensionType):
        def __init__(self):
            super().__init__(pa.int64(), "test.trap")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage_type, serialized):
            built.append(serialized)
            return cls()

    def trapped(batch):
        field = pa.field("more", pa.int64(), metadata={"ARROW:extension:name": "test.trap"})
        return batch.append_column(field, pa.array([0] * len(batch)))

    forge_journal(folder, "entries", trapped)
    pa.register_extension_type(Trap())
    try:
        assert any("extension type" in refusal for refusal in confined(folder, original, tmp_path / "out"))
    finally:
        pa.unregister_extension_type("test.trap")
    assert not built


@pytest.mark.parametrize("zone", ["../../../..{}", "{}", "No/Where"])
def test_a_zone_name_is_no_path(folder, original, tmp_path, zone):
    (outside := tmp_path / "outside").write_bytes(b"TZif")

    def rezoned(batch):
        at = pa.array([each | {"zone": zone.format(outside)} for each in batch["at"].to_pylist()], batch["at"].type)
        return batch.set_column(batch.schema.names.index("at"), "at", at)

    forge_journal(folder, "entries", rezoned)
    assert any("zone" in refusal.lower() for refusal in confined(folder, original, tmp_path / "out"))
