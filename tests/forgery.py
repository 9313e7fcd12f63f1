"""Archives as a stranger could make them: anything at all, under checksums that hold."""

import copy
import json

import pyarrow as pa

from notebookflow.archive.storage import commitlog, layout
from notebookflow.archive.storage.journal import checksum
from notebookflow.archive.storage.manifest import read_manifest, write_manifest

ODD = [None, True, -1, 0, 1, 3, 999_999, 2**40, 2**61, 2**70, 1.5, float("nan"), "", "x", "../x", "\0", "\ud800"]
ODD += ["x" * 300, "entries", "posted", "sink", "source", "join", "end", "timer", "int", [], [[]], ["x"], {}, {"x": {}}]


def places(value):
    """Each container inside `value`, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutate(random, value):
    """Replace, remove, repeat or rename one part of some JSON, in place."""
    holder, key = random.choice(list(places(value)))
    choice, odd = random.random(), copy.deepcopy(random.choice(ODD))
    if choice < 0.7:
        holder[key] = odd
    elif choice < 0.85:
        del holder[key]
    elif isinstance(holder, list):
        holder.append(copy.deepcopy(holder[key]))
    else:
        holder[str(odd)] = holder.pop(key)
    return key, choice, odd


def garble(random, data):
    start = random.randrange(len(data))
    stop = start + random.choice([0, 1, 1, 8, 200])
    odd = [b"", random.randbytes(stop - start), data[start:stop] * 2, b"\n", b'"', b"\\", b"[" * 5000, b"9" * 5000]
    return data[:start] + random.choice([*odd, b"\\ud800", b"e999", b"\xff"]) + data[stop:]


def records_of(folder, lane):
    lines = (folder / layout.log_file(lane, 0)).read_bytes().splitlines()
    return [record for line in lines if "synced" not in (record := json.loads(line[65:]))]


def forge_log(folder, lane, records):
    head, data, manifest = commitlog.FIRST_HEAD, b"", read_manifest(folder)
    for record in records:
        head, line = commitlog.line(head, record)
        data += line
    (folder / (name := layout.log_file(lane, 0))).write_bytes(data)
    manifest["sealed"][lane] |= {"length": len(data), "head": head}
    manifest["files"][name] = len(data)
    write_manifest(folder, manifest)


def forge_journal(folder, journal, change, serialize=pa.RecordBatch.serialize):
    """Put `change(batch)` in place of each block."""
    path = folder / layout.journal_file(journal, 0)
    batches = [change(batch) for batch in pa.ipc.open_stream(path.read_bytes())]
    messages = [batches[0].schema.serialize(), *map(serialize, batches)]
    path.write_bytes(b"".join(messages))
    for lane in (layout.COMMITS, layout.ADMISSIONS):
        records = records_of(folder, lane)
        for block in (block for record in records for block in record["blocks"] if block[0] == journal):
            block[2:4] = len(messages[0]), checksum(messages.pop(0))
        forge_log(folder, lane, records)
