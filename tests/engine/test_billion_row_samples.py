"""The sample files of the One Billion Row Challenge, read in place."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import BaseModel

import notebookflow as nf

SAMPLES = Path(__file__).parents[3] / "shared" / "data" / "1brc"
NAMES = "1 2 3 10 20 10000-unique-keys boundaries complex-utf8 dot rounding short shortest"


class Line(BaseModel):
    text: str


class Reading(BaseModel):
    station: str
    tenths: int


@dataclass
class Tally:
    low: int
    high: int
    total: int = 0
    count: int = 0


class Station(BaseModel):
    name: str
    figures: str


@nf.transform
def readings(line: Line) -> Reading:
    station, temperature = line.text.split(";")
    return Reading(station=station, tenths=int(temperature.replace(".", "")))


def open_tally(reading: Reading) -> Tally:
    return Tally(reading.tenths, reading.tenths)


def report(name: str, tally: Tally) -> Station:
    mean = (2 * tally.total + tally.count) // (2 * tally.count)  # Halves round up.
    return Station(name=name, figures="/".join(f"{tenths / 10:.1f}" for tenths in (tally.low, mean, tally.high)))


@nf.stateful(key="station", initial_from=open_tally, output=report)
def stations(tally: Tally, reading: Reading) -> None:
    tally.low, tally.high = min(tally.low, reading.tenths), max(tally.high, reading.tenths)
    tally.total += reading.tenths
    tally.count += 1


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are not beside this checkout")
@pytest.mark.parametrize("name", NAMES.split())
def test_a_sample_gives_its_expected_output(name):
    def lines():
        with (SAMPLES / f"measurements-{name}.txt").open(encoding="utf-8") as file:
            yield from ({"text": line.removesuffix("\n")} for line in file)

    frame = nf.Flow("stations", nf.source("lines", Line, lines) >> readings >> stations).run().frame("stations")
    found = ", ".join(f"{station}={figures}" for station, figures in sorted(frame.itertuples(index=False)))
    assert f"{{{found}}}\n" == (SAMPLES / f"measurements-{name}.out").read_text(encoding="utf-8")
