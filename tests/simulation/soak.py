"""`make soak`: many schedules over many flows. It goes on past a failure, and says how to see each one again."""

import argparse
import faulthandler
import logging
import sys
import time
import traceback
from collections import Counter

from simulation.fake_disk import scratch_root
from simulation.schedules import Trials

SCHEDULES_PER_FLOW = 25
HUNG_SECONDS = 120


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first schedule")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # The engine warns of faults that it survives.
    struck, failed, trials, started = Counter(), 0, None, time.perf_counter()
    with scratch_root() as root:
        for number in range(options.first, options.first + options.schedules):
            faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
            try:
                if trials is None or number % SCHEDULES_PER_FLOW == 0:
                    trials = Trials(number // SCHEDULES_PER_FLOW, root)
                struck.update(fault.kind for fault in trials.check(trials.at_random(number)))
            except Exception:
                failed += 1
                traceback.print_exc()
                print(f'To see it again: make soak ARGS="--first {number} --schedules 1"\n', file=sys.stderr)
    faulthandler.cancel_dump_traceback_later()
    rate = options.schedules / (time.perf_counter() - started)
    print(f"{options.schedules} schedules, {rate:.1f} a second, {failed} failed. Faults that struck: {dict(struck)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
