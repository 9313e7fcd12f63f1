"""A script on `nf.main`. Marker files in the working folder change how it behaves."""

import time
from pathlib import Path

from pydantic import BaseModel

import notebookflow as nf


class Note(BaseModel):
    text: str


def has(marker):
    return Path(marker).exists()


@nf.stateful(initial=Note(text=""), emit=nf.always, on_error="stop")
def joined(state: Note, note: Note) -> Note:
    if has("slow"):
        print("folding", flush=True)
        time.sleep(0.01)
    if has("broken"):
        raise ValueError("no good \x1b[2J")
    return Note(text=state.text[-20:] + note.text + "!" * has("changed"))


@nf.sink(name="renamed" if has("rewired") else "out")
def out(note: Note) -> None:
    if has("offline"):
        raise RuntimeError("the other end is down")


feed = nf.inbox() if has("served") else [{"text": "a"}] * (10_000 if has("long") else 3)
flow = nf.Flow("notes", nf.source("notes", Note, feed) >> joined >> out)

if __name__ == "__main__":
    nf.main(flow, {"/notes": "nowhere" if has("misrouted") else "notes"} if has("served") else None)
