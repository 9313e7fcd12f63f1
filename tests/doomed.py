"""A flow that can kill its own process with SIGKILL. Run it as `python doomed.py PLACE VALUE [resume]`."""

import os
import signal
import sys
from pathlib import Path

from counting import Number, Total, numbers

import notebookflow as nf

COUNT = 1000
SINKS = ("each", "running")


def doomed_flow(place=None, at=None, feed=None, folder="."):
    def hazard(here, value):
        if (here, value) == (place, at):
            os.kill(os.getpid(), signal.SIGKILL)

    def generate():
        for row in numbers(COUNT):
            hazard("feed", row["value"])
            yield row

    def note(sink, delivery, value):
        with Path(folder, f"{sink}.txt").open("a") as file:
            file.write(f"{delivery.id}\t{value}\n")

    @nf.transform
    def kept(number: Number) -> Number | None:
        hazard("transform", number.value)
        return number if number.value % 10 else None

    @nf.stateful(initial=Total(), emit=nf.every(7))
    def total(state: Total, number: Number) -> None:
        state.value += number.value
        hazard("fold", number.value)

    @nf.sink
    def each(number: Number, delivery) -> None:
        note("each", delivery, number.value)
        hazard("sink", number.value)

    @nf.sink
    def running(state: Total, delivery) -> None:
        note("running", delivery, state.value)

    source = nf.source("numbers", Number, feed or generate)
    return nf.Flow("doomed", source >> kept >> [total, each], total >> running, max_batch=64, journals=folder)


def delivered(sink, folder="."):
    """(delivery id, value) for every call of that sink, in any process."""
    return [tuple(line.split("\t")) for line in Path(folder, f"{sink}.txt").read_text().splitlines()]


def send_until_killed():
    """Print each value once its send has returned."""
    run = doomed_flow(feed=nf.inbox()).start()
    run.play()
    for row in numbers(COUNT * 100):
        run.send("numbers", row)
        print(row["value"], flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "send":
        send_until_killed()
    elif sys.argv[3:] == ["resume"]:
        doomed_flow(sys.argv[1], int(sys.argv[2])).resume().finish()
    else:
        doomed_flow(sys.argv[1], int(sys.argv[2])).run()
