"""Source, transform and sink as three processes, joined by their journals.

Start each in a terminal of its own, in any order and in the same folder:

    python examples/stream_pipeline.py source
    python examples/stream_pipeline.py transform
    python examples/stream_pipeline.py sink

    curl localhost:9090/api/stream/batch -H 'Content-Type: application/json' -d '{"events": [
        {"event_type": "stream.reading", "data": {"key": "a", "value": 21}}]}'

The sink appends {"key": "a", "value": 42} to doubled.jsonl. Stop or kill any of the three: started again, it carries
on, and nothing is lost or doubled. `--help` after the role lists the options.
"""

import sys
from typing import Annotated, ClassVar

from pydantic import BaseModel, Field

import notebookflow as nf

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
MAX_BATCH = 64  # Events in one tick.
CAPACITY = 1000  # How far each process may be ahead of the next.
LEASE = "30s"  # How long a dead process still holds back the one before it.


class Reading(BaseModel):
    event_type: ClassVar[str] = "stream.reading"
    key: str
    value: Annotated[int, Field(ge=INT64_MIN, le=INT64_MAX)]


@nf.transform
def doubled(reading: Reading) -> Reading:
    return Reading(key=reading.key, value=max(INT64_MIN, min(INT64_MAX, 2 * reading.value)))


source = nf.Flow("stream_source", nf.source("readings", Reading, nf.inbox()), max_batch=MAX_BATCH)
routes = {"/api/stream": "readings"}

readings = nf.follow(source.journals, "readings", consumer="transform", capacity=CAPACITY, lease=LEASE)
transform = nf.Flow("stream_transform", nf.source("readings", Reading, readings) >> doubled, max_batch=MAX_BATCH)

results = nf.follow(transform.journals, "doubled", consumer="sink", capacity=CAPACITY, lease=LEASE)
saved = nf.to_jsonl("saved", Reading, "doubled.jsonl")
sink = nf.Flow("stream_sink", nf.source("results", Reading, results) >> saved, max_batch=MAX_BATCH)

ROLES = {"source": source, "transform": transform, "sink": sink}

if __name__ == "__main__":
    role = sys.argv.pop(1) if len(sys.argv) > 1 else None
    if role not in ROLES:
        sys.exit(__doc__)
    nf.main(ROLES[role], routes if role == "source" else None)
