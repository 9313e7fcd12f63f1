"""Flows with windows, and what they should emit, worked out one event at a time."""

import datetime as dt
import random
from dataclasses import dataclass

import notebookflow as nf

DAY = 86_400
POISON, CROWDER = 13, 7  # One always fails. The other fails only in a state that holds two values already.


@dataclass
class Hit:
    key: str
    at: int
    value: int = 1


@dataclass
class Held:
    key: str
    start: int
    end: int
    values: list[int]


def refuses(values, value):
    return value == POISON or (value == CROWDER and len(values) == 2)


def held(key, values: list[int], window: nf.Window) -> Held:
    return Held(key, int(window.start.timestamp()), int(window.end.timestamp()), values)


def flow_of(folder, feed, window, emit=nf.on_eof, **options):
    @nf.stateful(key="key", initial=[], output=held, window=window, emit=emit)
    def gather(values: list[int], hit: Hit) -> None:
        fails = refuses(values, hit.value)
        values.append(hit.value)
        hit.value = -1  # No other window may see this.
        if fails:
            raise ValueError("refused")

    return nf.Flow("windows", nf.source("hits", Hit, feed) >> gather, journals=folder, **options)


def emitted(archive):
    frame = archive.frame("gather", envelope=True)
    rows = frame[["_origin", "key", "start", "end", "values"]].itertuples(index=False)
    return [(origin, key, start, end, list(values)) for origin, key, start, end, values in rows]


def seconds(count):
    return None if count is None else dt.timedelta(seconds=count)


class Clock:
    """The watermark of windows so short that a leap is a day."""

    def __init__(self, lateness, newest=-1e18, doubted=None):
        self.lateness, self.newest, self.doubted = lateness, newest, doubted
        self.mark = -1e18 if lateness is None else newest - lateness

    def after(self, at):
        newest = self.doubted if self.doubted is not None and at >= self.doubted - DAY else self.newest
        return Clock(self.lateness, newest, at) if at > newest + DAY else Clock(self.lateness, max(newest, at))


def sliding_model(hits, size, step, lateness, always=False):
    """The outputs, the late inputs and the failed ones."""
    clock, windows, outputs, late, failed = Clock(lateness), {}, [], [], []

    def close(origin, mark):
        for start in sorted(start for start in windows if start + size <= mark):
            states = windows.pop(start)
            outputs.extend((origin, key, start, start + size, values) for key, values in states.items() if not always)

    for origin, hit in enumerate(hits):
        moved = clock.after(hit.at)
        starts = [at for at in range(hit.at - size + 1, hit.at + 1) if at % step == 0 and at + size > moved.mark]
        if any(refuses(windows.get(start, {}).get(hit.key, []), hit.value) for start in starts):
            failed.append(origin)
            continue
        clock = moved
        close(origin, clock.mark)
        late += [] if starts else [origin]
        for start in starts:
            values = windows.setdefault(start, {}).setdefault(hit.key, [])
            values.append(hit.value)
            outputs += [(origin, hit.key, start, start + size, values.copy())] * always
    close(len(hits), 1e18)
    return outputs, late, failed


def session_model(hits, gap, lateness):
    clock, sessions, outputs, late, failed = Clock(lateness), [], [], [], []

    def bounds(session):
        return min(hits[row].at for row in session), max(hits[row].at for row in session) + gap

    def close(origin, mark):
        for session in sorted(sessions, key=lambda session: (bounds(session)[1], min(session))):
            if bounds(session)[1] <= mark:
                sessions.remove(session)
                values = []
                for row in sorted(session, key=lambda row: (hits[row].at, row)):
                    failed.append(row) if refuses(values, hits[row].value) else values.append(hits[row].value)
                outputs.extend([(origin, hits[session[0]].key, *bounds(session), values)] * bool(values))

    for origin, hit in enumerate(hits):
        clock = clock.after(hit.at)
        close(origin, clock.mark)
        own = [(session, *bounds(session)) for session in sessions if hits[session[0]].key == hit.key]
        if hit.at < clock.mark and not any(start <= hit.at for _, start, _ in own):
            late.append(origin)
            continue
        near = [session for session, start, end in own if start - gap < hit.at < end]
        sessions = [session for session in sessions if session not in near]
        sessions.append([origin, *(row for session in near for row in session)])
    close(len(hits), 1e18)
    return outputs, late, sorted(failed)


SHAPES = {"tumbling": (5, 5), "sliding": (6, 2), "uneven": (7, 3), "session": (4, 4)}


def case(shape, seed, failing, count=60):
    """Inputs, a window, a trigger and the model's answer."""
    rng, now, hits = random.Random(f"{shape}{seed}"), -20, []
    for _ in range(count):
        now += rng.choices([0, 1, 2, 9, 3 * DAY], [20, 20, 10, 3, 1])[0]
        at = now + rng.choices([0, -2, -11, 400 * DAY], [25, 10, 5, 1])[0]
        hits.append(Hit(rng.choice("abc"), at, rng.choice([1, 2, 3, 4, *[POISON, CROWDER, CROWDER] * failing])))
    (size, step), lateness = SHAPES[shape], [0, 3, None][seed % 3]
    options = {"time": "at" if seed % 4 else lambda hit: hit.at, "lateness": seconds(lateness)}
    if shape == "session":
        return hits, nf.session(seconds(size), **options), nf.on_eof, session_model(hits, size, lateness)
    window, always = nf.sliding(seconds(size), seconds(step), **options), seed % 5 == 4
    return hits, window, nf.always if always else nf.on_eof, sliding_model(hits, size, step, lateness, always)


def observed(archive):
    return emitted(archive), archive.dropped()["seq"].tolist(), sorted(archive.errors()["seq"])
