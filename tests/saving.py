"""Three file sinks. `python saving.py FIRST STRIDE` kills it at ever later calls, a folder each."""

import itertools
import os
import signal
import sys

from counting import Number, numbers

import notebookflow as nf
from notebookflow.archive.storage import disk

COUNT = 700
FORMATS = ("csv", "jsonl", "parquet")


def saving_flow(feed=None, formats=FORMATS, **options):
    sinks = [getattr(nf, f"to_{each}")(each, Number, f"out.{each}", **options) for each in formats]
    source = nf.source("numbers", Number, list(numbers(COUNT)) if feed is None else feed)
    return nf.Flow("saving", source >> sinks, max_batch=256, journals="journals")


def die_at(call):
    """In that write, sync or rename. A write gets half way first."""
    calls, write = itertools.count(), disk.write

    def hazardous(function):
        def wrapper(*arguments):
            if next(calls) == call:
                if function is write:
                    write(arguments[0], bytes(arguments[1])[: len(arguments[1]) // 2])
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)

        return wrapper

    disk.write, disk.sync, disk.rename = map(hazardous, (write, disk.sync, disk.rename))


if __name__ == "__main__":
    import pyarrow.csv
    import pyarrow.parquet  # noqa: F401

    saving_flow()
    for call in itertools.count(*map(int, sys.argv[1:])):
        os.mkdir(str(call))
        if not (child := os.fork()):
            os.chdir(str(call))
            die_at(call)
            saving_flow().run()
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)
        print(call, flush=True)
