"""The command line: run the chosen suites, print a Markdown table, and fail on a miss or a disagreement."""

import argparse
import importlib
import pkgutil
import sys
import traceback
from collections.abc import Sequence

from benchmarks import harness, suites
from benchmarks.report import HEADER, describe_machine


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0 when every suite ran, all answers agreed and every target was met."""
    known = sorted(module.name for module in pkgutil.iter_modules(suites.__path__))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="*", help=f"any of {', '.join(known)}; all of them by default")
    parser.add_argument("--quick", action="store_true", help="small inputs, one repeat: a check that the suites work")
    parser.add_argument("--repeats", type=int, default=harness.REPEATS, help="at most this many of each measurement")
    parser.add_argument("--large", action="store_true", help="take growth to 5 million events")
    options = parser.parse_args(arguments)
    harness.large = options.large
    harness.repeats_max = max(1, options.repeats)
    for name in options.suite:
        if name not in known:
            parser.error(f"there is no suite {name!r}; choose from {', '.join(known)}")

    print(describe_machine(), end="\n\n")
    if options.quick:
        print("Quick sizes: fixed costs weigh more than in a full run, so do not quote these figures.", end="\n\n")
    print(HEADER, flush=True)
    problems = [problem for name in options.suite or known for problem in run_suite(name, options.quick)]
    for problem in problems:
        print(f"\n{problem}", file=sys.stderr)
    return 1 if problems else 0


def run_suite(name: str, quick: bool) -> list[str]:
    """Print a suite's rows as they arrive, and return what went wrong."""
    problems = []
    try:
        for ratio in importlib.import_module(f"{suites.__name__}.{name}").run(quick):
            print(ratio.row(name), flush=True)
            if ratio.missed:
                problems.append(f"MISSED in {name}: {ratio.name} is {ratio.value:.3f}x, and must be {ratio.target}.")
    except Exception:  # One broken suite should not cost the figures of the others.
        problems.append(f"FAILED in {name}:\n{traceback.format_exc()}")
    return problems


if __name__ == "__main__":
    sys.exit(main())
