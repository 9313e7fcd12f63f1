"""chain, one event at a time: `step()`, and a step of Burr with its local tracker on."""

import notebookflow as nf
from benchmarks import workloads as work
from benchmarks.harness import Trial


def flow(trial: Trial) -> object:
    deliver, answer = work.summing_sink()
    readings = nf.source("readings", work.Reading, list(work.readings(trial.size)))
    run = nf.Flow("chain", readings >> nf.transform(work.double) >> nf.sink(deliver), journals=trial.folder).start()
    with trial.clock():
        for _ in range(trial.size):
            run.step()
    run.stop()
    return answer


def burr(trial: Trial) -> object:
    """One action does all that the flow's three stages do, and the tracker records its input and output."""
    from burr.core import ApplicationBuilder, State, action
    from burr.tracking import LocalTrackingClient

    deliver, answer = work.summing_sink()

    @action(reads=[], writes=["doubled"])
    def double(state: State, row: work.Row) -> State:
        doubled = work.double(work.Reading.model_validate(row))
        deliver(doubled)
        return state.update(doubled=doubled.model_dump())

    builder = ApplicationBuilder().with_actions(double).with_transitions(("double", "double")).with_entrypoint("double")
    application = builder.with_tracker(LocalTrackingClient("chain", str(trial.folder))).build()
    rows = list(work.readings(trial.size))
    with trial.clock():
        for row in rows:
            application.step(inputs={"row": row})
    return answer
