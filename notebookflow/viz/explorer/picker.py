"""A paged table whose rows can be chosen. HTML cannot call the kernel, so a clear button lies over each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ipywidgets as w

from notebookflow.viz.tables import note
from notebookflow.viz.widgets import Panel, row, styled


class Picker:
    """Pages count from 0 in code, and from 1 on the screen."""

    def __init__(
        self, panel: Panel, size: int, on_choose: Callable[[Any], object], on_turn: Callable[[int], object]
    ) -> None:
        self.size, self.page, self.pages = size, 0, 1
        self.keys: list[Any] = []
        self._on_choose, self._on_turn = on_choose, on_turn
        self.table = w.HTML()
        self.buttons = [panel.button("", partial(self._clicked, place)) for place in range(size)]
        sheet = styled(w.Box([self.table, styled(w.VBox(self.buttons), "nf-picks")]), "nf-sheet")
        self.widget = styled(w.Box([sheet]), "nf-picker")
        self.first = panel.button("", lambda: on_turn(0), "angle-double-left", "First page")
        self.previous = panel.button("", lambda: on_turn(self.page - 1), "angle-left", "Previous page")
        self.next = panel.button("", lambda: on_turn(self.page + 1), "angle-right", "Next page")
        self.last = panel.button("", lambda: on_turn(self.pages - 1), "angle-double-right", "Last page")
        self.number, self._total = w.IntText(1, tooltip="Page"), w.HTML()
        panel.watch(self.number, self._typed)
        self.pager = styled(row(self.first, self.previous, self.number, self._total, self.next, self.last), "nf-pager")

    def _clicked(self, place: int) -> None:
        if place < len(self.keys):
            self._on_choose(self.keys[place])

    def _typed(self) -> None:
        if self.number.value != self.page + 1:
            self._on_turn(self.number.value - 1)

    def turn(self, page: int, count: int) -> range:
        """Go to the nearest page of `count` rows, and give the positions of the rows on it."""
        self.pages = max(1, -(-count // self.size))
        self.page = max(0, min(page, self.pages - 1))
        self.number.value, self._total.value = self.page + 1, note(f"of {self.pages:,}")
        self.first.disabled = self.previous.disabled = self.page == 0
        self.next.disabled = self.last.disabled = self.page == self.pages - 1
        return range(self.page * self.size, min(count, (self.page + 1) * self.size))

    def fill(self, html: str, keys: Sequence[Any], label: str) -> None:
        self.keys, self.table.value = list(keys), html
        for place, button in enumerate(self.buttons):
            button.layout.display = None if place < len(keys) else "none"
            button.tooltip = f"{label} {keys[place]}" if place < len(keys) else ""

    def mark(self, key: Any) -> None:
        for place, button in enumerate(self.buttons):
            button.button_style = "info" if self.keys[place : place + 1] == [key] else ""
