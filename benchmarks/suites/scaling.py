"""Two Dask workers against one: on a CPU-bound handler, by stage and by key, and on a flow that mostly reads."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client, LocalCluster

import notebookflow as nf
from benchmarks import harness
from benchmarks import workloads as work
from benchmarks.harness import Trial, require_agreement, scratch_folder
from benchmarks.report import AtLeast, Ratio
from notebookflow.graph.stages import Source

EVENTS = 6_000
LINES = 500_000
QUICK_EVENTS = 200
WARM_UP_EVENTS = 40
ROUNDS = 12_000  # About a millisecond of pure Python for each event.
MULTIPLIER, MODULUS = 48_271, 2**31 - 1
REPEATS = 3


def run(quick: bool) -> Iterator[Ratio]:
    """Both clusters stay up, as starting one takes as long as a trial. The work is in their processes."""
    events, repeats = (QUICK_EVENTS, 1) if quick else (EVENTS, min(REPEATS, harness.repeats_max))
    with cluster_of(2) as two, cluster_of(1) as one:
        for name, contender in {"executor=": spread, "cluster=": sharded}.items():
            for client in (two, one):
                measured(contender, client, WARM_UP_EVENTS)
            pairs = [[measured(contender, client, events) for client in (two, one)] for _ in range(repeats)]
            answers = [(name, trial.answer) for pair in pairs for trial in pair]
            require_agreement("answers", [("the closed form", expected(events)), *answers])
            rates = (max(trial.thousands_per_second for trial in trials) for trials in zip(*pairs, strict=True))
            # At quick sizes a run is mostly its fixed cost, which no worker shares.
            yield Ratio(f"{name} on two workers against one", *rates, "k events/s", None if quick else AtLeast(1.7))
        yield from reading(two, one, QUICK_EVENTS if quick else LINES, repeats)


def reading(two: Client, one: Client, lines: int, repeats: int) -> Iterator[Ratio]:
    """One JSON Lines file and a light handler, so that most of the work is parsing and validating."""
    rows = list(work.readings(lines))
    doubled = [tuple(work.double(work.Reading(**row)).model_dump().values()) for row in rows]
    contenders = {"two workers": two, "one": one, "no cluster": None}
    rates = dict.fromkeys(contenders, 0.0)
    with scratch_folder() as shared:
        (file := shared / "readings.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        path = nf.source("readings", work.Reading, nf.read_jsonl(file)) >> nf.transform(work.double)
        for name, client in [*contenders.items()] * repeats:
            with scratch_folder() as folder:
                flow, trial = nf.Flow("reading", path, journals=folder), Trial(lines, folder)
                with trial.clock():
                    archive = flow.run(cluster=client, partition_by="key") if client else flow.run()
                answer = list(archive.frame("double").itertuples(index=False, name=None))
            require_agreement("answers", [("a plain loop", doubled), (name, answer)])
            rates[name] = max(rates[name], trial.thousands_per_second)
    for other in ("one", "no cluster"):
        title = f"cluster= reading JSON Lines, on two workers against {other}"
        yield Ratio(title, rates["two workers"], rates[other], "k events/s", None)


@contextmanager
def cluster_of(workers: int) -> Iterator[Client]:
    with (
        LocalCluster(host="127.0.0.1", dashboard_address=None, n_workers=workers, threads_per_worker=1) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def churned(reading: work.Reading) -> work.Reading:
    value = reading.value
    for _ in range(ROUNDS):
        value = (value * MULTIPLIER) % MODULUS
    return work.Reading(key=reading.key, value=value)


def expected(events: int) -> list[tuple[str, int]]:
    factor = pow(MULTIPLIER, ROUNDS, MODULUS)
    return sorted((row["key"], row["value"] * factor % MODULUS) for row in work.readings(events))


def measured(contender: Callable[[Trial, Source, Client], nf.Archive], client: Client, events: int) -> Trial:
    with scratch_folder() as folder:
        trial, file = Trial(events, folder), folder / "readings.parquet"
        pq.write_table(pa.Table.from_pylist(list(work.readings(events))), file)
        with trial.clock():
            archive = contender(trial, nf.source("readings", work.Reading, nf.read_parquet(file)), client)
        trial.answer = sorted(archive.frame("churned").itertuples(index=False, name=None))
    return trial


def spread(trial: Trial, readings: Source, client: Client) -> nf.Archive:
    return nf.Flow("churn", readings >> nf.transform(executor=client)(churned), journals=trial.folder).run()


def sharded(trial: Trial, readings: Source, client: Client) -> nf.Archive:
    flow = nf.Flow("churn", readings >> nf.transform(churned), journals=trial.folder)
    return flow.run(cluster=client, partition_by="key")
