"""A long run shows a progress bar on a terminal, and nothing in a pipe."""

import os
import select
import subprocess
from pathlib import Path

import pytest
from children import python
from counting import PATIENCE_S, counting_flow

from notebookflow.engine import observers

termios = pytest.importorskip("termios", reason="this system has no pseudo-terminals")

SLOW_RUN = """
import os, time
from counting import counting_flow

def trickle():
    print("begun", flush=True)
    while not os.path.exists("enough"):
        time.sleep(0.005)
        yield {"value": 1}

counting_flow(trickle).run()
"""


def test_progress_shows_on_a_terminal_and_not_in_a_pipe(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    try:
        # The piped run starts first and ends with the other, so it too lasts long enough to earn a bar.
        with python("-c", SLOW_RUN, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as piped:
            assert piped.stdout.readline() == "begun\n"
            with python("-c", SLOW_RUN, stdout=terminal, stderr=terminal) as watched:
                shown = b""
                while b"/s" not in shown:
                    assert select.select([screen], [], [], PATIENCE_S)[0], shown
                    shown += os.read(screen, 4096)
                Path("enough").touch()
                assert b"counting" in shown
                assert (watched.wait(PATIENCE_S), piped.wait(PATIENCE_S), piped.stdout.read()) == (0, 0, "")
    finally:
        os.close(screen)
        os.close(terminal)


@pytest.mark.parametrize("disable", ["", "1"])
def test_tqdm_disable_turns_the_bar_off(monkeypatch, capsys, disable):
    monkeypatch.setenv("TQDM_DISABLE", disable)
    monkeypatch.setattr(observers, "PROGRESS_DELAY_SECONDS", -1)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    counting_flow([{"value": 1}]).run()
    assert ("counting" in capsys.readouterr().err) == (not disable)


def test_a_kernel_shows_the_bar_except_to_nbval():
    from jupyter_client.manager import start_new_kernel

    cell = """
import os, notebookflow as nf, dataclasses
os.environ.pop("TQDM_DISABLE", None)
nf.engine.observers.PROGRESS_DELAY_SECONDS = -1
Row = dataclasses.make_dataclass("Row", [("n", int)])
archive = nf.Flow("shown", nf.source("rows", Row, [{"n": 1}])).run()
"""
    manager, client = start_new_kernel()
    try:
        for store_history in (True, False):
            kinds = []
            client.execute_interactive(
                cell, store_history=store_history, output_hook=lambda m, kinds=kinds: kinds.append(m["msg_type"])
            )
            assert "error" not in kinds
            assert ("display_data" in kinds) == store_history
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
