"""What an open dashboard costs a playing run. It reads and draws as in a notebook, but no browser receives it."""

import threading
from collections.abc import Iterator
from functools import partial

import notebookflow as nf
from benchmarks.contenders.flow import bank_flow
from benchmarks.harness import REPEATS, Contender, Trial, compare
from benchmarks.report import AtMost, Ratio

EVENTS = 1_000_000
QUICK_EVENTS = 100_000
TARGET = AtMost(1.1)


def run(quick: bool) -> Iterator[Ratio]:
    contenders: dict[str, Contender] = {"open": partial(play, watched=True), "none": partial(play, watched=False)}
    best = compare(contenders, QUICK_EVENTS if quick else EVENTS, 1 if quick else REPEATS)
    yield Ratio(
        "bank: playing with a dashboard against without", best["open"].seconds, best["none"].seconds, "s", TARGET
    )


def play(trial: Trial, watched: bool) -> object:
    flow, answer = bank_flow(trial, generated=True)
    run, ended = flow.start(), threading.Event()
    board = nf.dashboard(run) if watched else None

    class Ending(nf.Observer):
        def on_status(self) -> None:
            if not run.is_open:
                ended.set()

    with run.observed(Ending()), trial.clock():
        run.play()
        ended.wait()
    if board:
        board.close()
        if board.alert.value:
            raise RuntimeError(f"The dashboard did not draw: {board.alert.value}")
    run.finish()
    return answer
