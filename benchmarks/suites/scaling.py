"""Two Dask workers against one on a CPU-bound handler: for one stage, and for a flow that is split by key."""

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
