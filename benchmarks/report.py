"""A result is a ratio of two figures from the same run, judged against a target and printed as Markdown."""

import os
import platform
from dataclasses import dataclass
from importlib import metadata

HEADER = "| Suite | Comparison | Measured | Against | Ratio | Target | Result |\n|---|---|--:|--:|--:|---|---|"
LIBRARIES = ("pydantic", "pyarrow", "pandas", "bytewax", "dbos", "apache-burr")


@dataclass(frozen=True)
class AtLeast:
    """A floor for a ratio."""

    bound: float

    def met_by(self, value: float) -> bool:
        return value >= self.bound

    def __str__(self) -> str:
        return f"at least {self.bound:g}x"


@dataclass(frozen=True)
class AtMost:
    """A ceiling for a ratio."""

    bound: float

    def met_by(self, value: float) -> bool:
        return value <= self.bound

    def __str__(self) -> str:
        return f"at most {self.bound:g}x"


@dataclass(frozen=True)
class Ratio:
    """`measured / against`, both in `unit`. Missing the `target` fails the run; missing the `goal` does not."""

    name: str
    measured: float
    against: float
    unit: str
    target: AtLeast | AtMost | None = None
    goal: AtLeast | AtMost | None = None

    @property
    def value(self) -> float:
        return self.measured / self.against

    @property
    def missed(self) -> bool:
        return self.target is not None and not self.target.met_by(self.value)

    def row(self, suite: str) -> str:
        """One line of the table that `HEADER` opens."""
        targets, results = [], []
        if self.target is not None:
            targets.append(str(self.target))
            results.append("MISSED" if self.missed else "met")
        if self.goal is not None:
            targets.append(f"goal {self.goal.bound:g}x")
            results.append("goal met" if self.goal.met_by(self.value) else "goal not reached")
        figures = [f"{_rounded(figure)} {self.unit}" for figure in (self.measured, self.against)]
        cells = [suite, self.name, *figures, f"{self.value:.2f}x", "; ".join(targets), "; ".join(results)]
        return f"| {' | '.join(cells)} |"


def _rounded(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def describe_machine() -> str:
    """The hardware, versions and load that a reader needs to judge the figures."""
    installed = {package.name: package.version for package in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in LIBRARIES if name in installed)
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"{memory_bytes / 2**30:.0f} GiB; Python {platform.python_version()}, {versions}. "
        f"Load average at the start: {os.getloadavg()[0]:.2f}."
    )
