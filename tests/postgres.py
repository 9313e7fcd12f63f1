"""A PostgreSQL server of the tests' own, on a unix socket in a temporary folder."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from real_parts import needs, needs_module

PASSWORD = "tr0ub4dor-and-3"


@contextmanager
def running_postgres():
    """Gives its URL."""
    needs_module("psycopg")
    initdb = Path(
        needs(
            shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None), "PostgreSQL"
        )
    )
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory(prefix="pg") as folder:

        def call(program, *arguments):
            command = [initdb.with_name(program), "-D", "data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
        call("initdb", "-U", "tester", "--pwfile=password", "-A", "password", "-E", "UTF8", "--no-locale", "--no-sync")
        call("pg_ctl", "-l", "log", "-o", f"-F -k {folder} -c listen_addresses=''", "start")
        try:
            yield f"postgresql+psycopg://tester:{PASSWORD}@/postgres?host={folder}"
        finally:
            call("pg_ctl", "-m", "immediate", "stop")
