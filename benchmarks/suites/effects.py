"""What a recorded effect costs: beside a DBOS step, when slow calls overlap, and as history grows."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial

import notebookflow as nf
from benchmarks import workloads as work
from benchmarks.harness import Contender, Trial, compare, require_agreement
from benchmarks.report import AtLeast, AtMost, Ratio

EVENTS = 2_000
QUICK_EVENTS = 300
SLOW_CALLS = 1_000
SLOW_CALL_SECONDS = 0.05
CONCURRENCY = 50
SHORT_HISTORY = 10_000
QUICK_SHORT_HISTORY = 1_000
WARM_UP_EVENTS = 100
REPEATS = 3


def run(quick: bool) -> Iterator[Ratio]:
    repeats = 1 if quick else REPEATS
    yield from beside_dbos(QUICK_EVENTS if quick else EVENTS, repeats)
    yield from overlapping(repeats)
    yield from with_history(QUICK_SHORT_HISTORY if quick else SHORT_HISTORY, repeats)


def beside_dbos(events: int, repeats: int) -> Iterator[Ratio]:
    contenders: dict[str, Contender] = {
        "notebookflow": live,
        "DBOS": dbos_steps,
        "tuned DBOS": partial(dbos_steps, tuned=True),
    }
    best = compare(contenders, events, repeats, WARM_UP_EVENTS)
    ours, default, tuned = (trial.thousands_per_second for trial in best.values())
    yield Ratio("an effect per event against a DBOS step per event", ours, default, "k events/s", AtLeast(10))
    yield Ratio("an effect per event against tuned DBOS", ours, tuned, "k events/s")


def overlapping(repeats: int) -> Iterator[Ratio]:
    contenders: dict[str, Contender] = {
        "sync": partial(live, call=slow_quote, concurrency=CONCURRENCY),
        "async": partial(live, call=slow_async_quote, concurrency=CONCURRENCY),
    }
    for kind, trial in compare(contenders, SLOW_CALLS, repeats, WARM_UP_EVENTS).items():
        require_agreement("answers", [(kind, trial.answer), ("a plain loop", expected(SLOW_CALLS))])
        name = (
            f"{SLOW_CALLS:,} {kind} calls of {SLOW_CALL_SECONDS * 1e3:g} ms, {CONCURRENCY} at once, against the ideal"
        )
        yield Ratio(name, trial.seconds, SLOW_CALLS * SLOW_CALL_SECONDS / CONCURRENCY, "s", AtMost(1.5))


def with_history(short: int, repeats: int) -> Iterator[Ratio]:
    contenders: dict[str, Contender] = {"live": live, "replay": replayed}
    few, many = (compare(contenders, size, repeats, WARM_UP_EVENTS) for size in (short, 10 * short))
    for kind in contenders:
        costs = (1e6 * trial.seconds / trial.size for trial in (many[kind], few[kind]))
        yield Ratio(f"{kind}: cost per call for {10 * short:,} calls against {short:,}", *costs, "µs", AtMost(1.3))


def quote(key: str, value: int) -> int:
    """Stands for the outside call. It takes no time, so that what is measured is the cost of recording it."""
    return len(key) + value % 1_000


def slow_quote(key: str, value: int) -> int:
    time.sleep(SLOW_CALL_SECONDS)
    return quote(key, value)


async def slow_async_quote(key: str, value: int) -> int:
    await asyncio.sleep(SLOW_CALL_SECONDS)
    return quote(key, value)


def expected(events: int) -> tuple[list[int], int]:
    """Every contender's answer: the results in input order, and how many calls it has on record."""
    return [quote(**row) for row in work.readings(events)], events


def quoting_flow(trial: Trial, call: Callable[..., object], concurrency: int = 1) -> nf.Flow:
    recorded = nf.effect(concurrency=concurrency)(call)

    @nf.transform
    def quoted(reading: work.Reading) -> work.Reading:
        return work.Reading(key=reading.key, value=recorded(reading.key, reading.value))

    readings = nf.source("readings", work.Reading, list(work.readings(trial.size)))
    return nf.Flow("quotes", readings >> quoted, journals=trial.folder)


def answer_in(archive: nf.Archive) -> tuple[list[int], int]:
    return archive.frame("quoted")["value"].tolist(), len(archive.effects())


def live(trial: Trial, call: Callable[..., object] = quote, concurrency: int = 1) -> object:
    flow = quoting_flow(trial, call, concurrency)
    with trial.clock():
        archive = flow.run()
    return answer_in(archive)


def replayed(trial: Trial) -> object:
    flow = quoting_flow(trial, quote)
    recorded = flow.run()
    with trial.clock():
        archive = flow.replay(recorded).finish()
    if not archive.effects()["reused"].all():
        raise RuntimeError("The replay made calls, where it should have read their results.")
    return answer_in(archive)


def dbos_steps(trial: Trial, tuned: bool = False) -> object:
    """One workflow with a step per event. Tuned, SQLite does not sync each step, which still survives a kill."""
    import sqlalchemy
    from dbos import DBOS, DBOSConfig, SetWorkflowID

    url = f"sqlite:///{trial.folder / 'dbos.sqlite'}"
    config = DBOSConfig(name="quotes", system_database_url=url, enable_otlp=False, log_level="ERROR")
    if tuned:
        config["system_database_engine"] = engine = sqlalchemy.create_engine(url)

        @sqlalchemy.event.listens_for(engine, "connect")
        def sync_less(connection, _):
            connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")

    DBOS(config=config)
    step, rows = DBOS.step()(quote), list(work.readings(trial.size))

    @DBOS.workflow()
    def quoted() -> list[int]:
        readings = (reading for batch in work.batches(work.Reading, rows) for reading in batch)
        return [work.Reading(key=each.key, value=step(each.key, each.value)).value for each in readings]

    DBOS.launch()
    try:
        with SetWorkflowID("quotes"), trial.clock():
            values = quoted()
        return values, len(DBOS.list_workflow_steps("quotes"))
    finally:
        DBOS.destroy(destroy_registry=True)
