"""Child processes that can import the package and the helper modules of the tests."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

TESTS = Path(__file__).parent


@contextmanager
def python(*arguments, **options):
    """A running child, which does not outlive the block."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)])}
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, text=True, **options) as child:
        try:
            yield child
        finally:
            child.kill()
