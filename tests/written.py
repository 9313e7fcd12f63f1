"""Archives of one source, written without the engine, so that a test chooses the blocks and how the writer ends."""

import pyarrow as pa

from notebookflow.archive.archive import Archive
from notebookflow.archive.storage.journal import to_batch
from notebookflow.archive.storage.writer import Writer
from notebookflow.events.codec import codec_for


def begin(journals, *classes, stage="rows"):
    plain = {"placeholder": False, "live": False, "options": {}, "code": {}, "fingerprint": ""}
    stages = {stage: {"kind": "source", "schemas": codec_for(*classes).schemas} | plain}
    return Writer.create(journals, {"flow": "written", "stages": stages, "edges": []})


def append(writer, classes, events):
    (stage,) = writer.manifest["stages"]
    times = pa.array([0] * len(events), pa.timestamp("us", "UTC"))
    batch = to_batch(codec_for(*classes).encode(events), {"_time": times})
    writer.commit({stage: batch}, {"inputs": [["events", stage, len(events)]]})


def written(journals, events, classes=None, block=1000, stage="rows"):
    classes = classes or list(dict.fromkeys(map(type, events)))
    writer = begin(journals, *classes, stage=stage)
    for start in range(0, len(events), block):
        append(writer, classes, events[start : start + block])
    writer.close("completed")
    return Archive(writer.folder)
