"""What the dashboard and the explorer share. A widget cleans up after itself, and no error in it goes unseen."""

from __future__ import annotations

import html
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import resources
from typing import Any

import ipywidgets as w
from IPython.display import display

from notebookflow.errors import FlowError
from notebookflow.viz import cells
from notebookflow.viz.markup import NO_MATH_CLASSES

TEXT_CHARACTERS_MAX = 20_000  # Of a traceback or other block of text. Its end is kept.
CSS = resources.files(__package__).joinpath("widgets.css").read_text(encoding="utf-8")


class Panel(w.VBox):  # type: ignore[misc]
    """A whole widget. Running the cell that made it again closes it, as that cell's output is gone.

    A subclass calls `show(...)` with its parts, placing `self.alert` among them, and overrides `static_html` and
    `release`. Its callbacks go through `button`, `watch` or `in_background`.
    """

    def __init__(self, title: str, css: str = "") -> None:
        super().__init__()
        self._title = title
        self._workers: list[threading.Thread] = []
        self._starting = threading.Lock()  # A worker may start another.
        self._sheet = styled(w.HTML(f"<style>{CSS}{css}</style>"), "nf-hidden")
        self.alert = styled(w.HTML(), "nf-alert")
        self.is_closed = False
        styled(self, "nf-panel", *NO_MATH_CLASSES)
        cells.claim(title, self.close)

    def show(self, *parts: w.Widget) -> None:
        self.children = (self._sheet, *parts)

    def static_html(self) -> str:
        """What a saved notebook shows without a kernel. It holds no run id, time or address."""
        raise NotImplementedError

    def release(self) -> None:
        """Let go of runs, files and observers. It is called once, on closing."""

    def close(self) -> None:
        if not getattr(self, "is_closed", True):
            self.is_closed = True
            self.release()
            for child in (*self.children, self._sheet, self.alert):
                close_all(child)
            self.layout.close()
        super().close()

    def __repr__(self) -> str:
        return f"<{self._title}>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {**super()._repr_mimebundle_(**options), "text/html": self.static_html()}

    def _ipython_display_(self) -> None:
        if self.is_closed:
            print(f"{self!r} is closed.")
            return
        bundle = self._repr_mimebundle_()
        if cells.is_in_jupyterlab():
            # It never falls back from a widget that its kernel lacks. So the copy is an output of its own, which
            # the live widget's style sheet hides.
            display({"text/html": f'<div class="nf-saved">{bundle.pop("text/html")}</div>'}, raw=True)
        display(bundle, raw=True)

    @contextmanager
    def showing_errors(self) -> Iterator[None]:
        """Jupyter would send an exception in a callback or a thread to a log that nobody reads."""
        try:
            yield
        except Exception as error:
            self.show_error(error)

    def show_error(self, error: BaseException) -> None:
        self.alert.value = error_html(error)

    def in_background(self, action: Callable[[], object], then: Callable[[], object] | None = None) -> None:
        """Run `action` on a thread of its own, and `then` after it, whether or not it raised."""

        def work() -> None:
            with self.showing_errors():
                action()
            if then and not self.is_closed:
                with self.showing_errors():
                    then()

        worker = threading.Thread(target=work, name="notebookflow-widget", daemon=True)
        with self._starting:
            worker.start()
            self._workers = [*(each for each in self._workers if each.is_alive()), worker]

    def _busy_worker(self) -> threading.Thread | None:
        with self._starting:
            return next((each for each in self._workers if each.is_alive()), None)

    def wait(self, timeout: float | None = None) -> None:
        """Block until the background actions have ended."""
        while worker := self._busy_worker():
            worker.join(timeout)
            if worker.is_alive():
                raise TimeoutError(f"{self!r} was still busy after {timeout} seconds.")

    def button(self, label: str, action: Callable[[], object], icon: str = "", tooltip: str = "") -> w.Button:
        """A button that clears the last error and calls `action`, which must not block."""

        def clicked(_: w.Button) -> None:
            self.alert.value = ""
            with self.showing_errors():
                action()

        button = w.Button(description=label, icon=icon, tooltip=tooltip or label)
        button.on_click(clicked)
        return button

    def watch(self, control: w.Widget, action: Callable[[], object], trait: str = "value") -> None:
        """Call `action` whenever the control changes."""

        def changed(_: object) -> None:
            with self.showing_errors():
                action()

        control.observe(changed, trait)


def styled(widget: w.Widget, *classes: str) -> Any:
    for name in classes:
        widget.add_class(name)
    return widget


def row(*children: w.Widget) -> w.HBox:
    """Controls side by side, wrapping in a narrow window."""
    return styled(w.HBox(children), "nf-row")


def close_all(widget: w.Widget) -> None:
    """ipywidgets keeps every widget, layout and style alive until it is closed itself."""
    if not isinstance(widget, Panel):
        for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
            if isinstance(part, w.Widget):
                close_all(part)
    widget.close()


def badge(status: str) -> str:
    name = html.escape(status)
    return f'<span class="nf-badge nf-{name}">{name.replace("_", " ")}</span>'


def preformatted(text: str) -> str:
    """Several lines of the user's text, as text."""
    kept = text if len(text) <= TEXT_CHARACTERS_MAX else "…" + text[-TEXT_CHARACTERS_MAX:]
    return f"<pre>{html.escape(kept.encode(errors='backslashreplace').decode())}</pre>"


def error_html(error: BaseException) -> str:
    """Our own errors explain themselves. Any other comes with its traceback."""
    frames = getattr(error, "traceback", "") if isinstance(error, FlowError) else traceback.format_exception(error)
    details = preformatted("".join(frames)) if frames else ""
    return f'<div class="nf-error"><b>{html.escape(type(error).__name__)}</b>{preformatted(str(error))}{details}</div>'
