"""A real JupyterLab on loopback, driven in a real browser. Tests get one from the `lab` fixture."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
from real_parts import needs_module, needs_program

TIMEOUT_S = 90
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
KERNEL_IS_IDLE = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
RUN_CELL = """async index => {
    jupyterapp.shell.currentWidget.content.activeCellIndex = index;
    await jupyterapp.commands.execute('notebook:run-cell');
}"""
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # Otherwise cells that are scrolled out of sight are not in the page.
    "notebook-extension/tracker": {"windowingMode": "none"},
}


class Notebook:
    """An open notebook with an idle kernel. `page` is its Playwright page."""

    def __init__(self, page):
        self.page = page

    def run(self, index):
        """Run one cell to its end, and return a locator for its output."""
        self.page.evaluate(RUN_CELL, index)
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea").first

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
        )


class Lab:
    """`folder` is what the server shows, and the working directory of its kernels."""

    def __init__(self, folder, url, token, browser):
        self.folder = folder
        self._url, self._token, self._browser = url, token, browser
        self._numbers = itertools.count()

    def new(self, *cells):
        """Open a new notebook of these code cells."""
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        name = f"notebook_{next(self._numbers)}.ipynb"
        nbformat.write(notebook, self.folder / name)
        return self._show(name)

    def open(self, path):
        """Open a copy of a notebook file."""
        shutil.copy(path, self.folder)
        return self._show(path.name)

    def _show(self, name):
        page = self._browser.new_page(viewport={"width": 1280, "height": 1000})
        page.set_default_timeout(TIMEOUT_S * 1000)
        page.goto(f"{self._url}lab/workspaces/w{next(self._numbers)}/tree/{name}?token={self._token}")
        page.wait_for_function(KERNEL_IS_IDLE)
        return Notebook(page)


@contextlib.contextmanager
def running_lab(home):
    """Start JupyterLab and a browser, with all their settings and files under `home`."""
    needs_module("jupyterlab")
    needs_module("playwright")
    chromium = needs_program("chromium", "chromium-browser", "google-chrome")
    from playwright.sync_api import sync_playwright

    folder = home / "notebooks"
    folder.mkdir()
    token = secrets.token_hex(16)
    with _server(home, folder, token) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        with contextlib.closing(browser):
            yield Lab(folder, url, token, browser)


@contextlib.contextmanager
def _server(home, folder, token):
    for plugin, values in SETTINGS.items():
        file = home / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    folders = ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR"]
    folders += ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"]
    environment = os.environ | {name: str(home / name) for name in folders} | {"JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += ["--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"]
    log = home / "lab.log"
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        # The server logs this line after it has written its address, and just before it starts to answer.
        deadline = time.monotonic() + TIMEOUT_S
        while "Use Control-C" not in log.read_text():
            assert time.monotonic() < deadline, log.read_text()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(0.05)
            assert server.returncode is None, log.read_text()
        yield json.loads((home / "JUPYTER_RUNTIME_DIR" / f"jpserver-{server.pid}.json").read_text())["url"]
    finally:
        server.terminate()
        try:
            server.wait(TIMEOUT_S)
        finally:
            server.kill()
