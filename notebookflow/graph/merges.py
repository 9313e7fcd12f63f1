"""`nf.merge`: a join that only copies fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from notebookflow.errors import WiringError
from notebookflow.events.records import Current
from notebookflow.events.schema import describe, shape
from notebookflow.graph.declare import join
from notebookflow.graph.derived import fields_of, no_handler, or_none, output_model
from notebookflow.graph.handlers import Handler, Returns
from notebookflow.graph.keys import KeyLike
from notebookflow.graph.middleware import MiddlewareLike
from notebookflow.graph.options import no_such_field
from notebookflow.graph.stages import How, Join, OnError, Stage


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Merge(Join):
    event: type
    columns: dict[str, str] | None  # The catalog's fields to their names in the output; None for all but its key.

    @property
    def handlers(self) -> dict[str, Handler]:
        return {role: handler for role, handler in super().handlers.items() if role != "handler"}

    @property
    def options(self) -> dict[str, str]:
        names = (" as ".join(dict.fromkeys(pair)) for pair in self.copied(self.references[0]).items())
        return super().options | {"columns": ", ".join(names)}

    @cached_property
    def takes(self) -> tuple[type, ...]:
        return (self.event,)

    @cached_property
    def references(self) -> tuple[type, ...]:
        classes = self.catalog.returns.classes
        if len(classes) != 1:
            raise WiringError(
                f"{self.name!r} needs a catalog of one event class, but {self.catalog.name!r} emits {len(classes)}."
            )
        return classes

    @cached_property
    def returns(self) -> Returns:
        return Returns((self._model(self.event, self.references[0]),))

    def emitted(self, current: Current) -> tuple[type, ...]:
        classes = current(self.event), current(self.references[0])
        return self.returns.classes if classes == (self.event, *self.references) else (self._model(*classes),)

    def copied(self, reference: type) -> dict[str, str]:
        if self.columns is not None:
            return self.columns
        return {name: name for name in fields_of(self.name, reference) if name not in self.catalog_key.fields}

    def _model(self, event: type, reference: type) -> type:
        ours, theirs = fields_of(self.name, event), fields_of(self.name, reference)
        self.key.schemas(self.name, event)
        self.catalog_key.schemas(self.name, reference)
        annotations = {name: annotation for name, (annotation, _) in ours.items()}
        for field, name in self.copied(reference).items():
            if field not in theirs:
                raise no_such_field(self.name, "copies", field, reference, theirs)
            if name in annotations:
                raise WiringError(
                    f"{self.name!r} would have two fields named {name!r}. Leave the catalog's out of columns=, "
                    f"or rename it: columns={{{field!r}: {f'{self.catalog.name}_{field}'!r}}}."
                )
            annotations[name] = or_none(theirs[field][0]) if self.how == "left" else theirs[field][0]
        model = output_model(self.name, annotations, event, reference, extra="extra" in describe(event)[0])
        for name, (_, schema) in ours.items():
            if shape(schema) != shape(describe(model)[0]["fields"][name]):
                raise WiringError(
                    f"{self.name!r} cannot copy {name!r}: only one of {event.__name__} and {reference.__name__} "
                    "has use_enum_values. Set it on both or on neither."
                )
        return model


def merge(
    name: str,
    event: type,
    *,
    catalog: Stage,
    on: KeyLike | None = None,
    key: KeyLike | None = None,
    catalog_key: KeyLike | None = None,
    how: How = "inner",
    columns: str | Sequence[str] | Mapping[str, str] | None = None,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Merge:
    """Each event with fields added from the catalog's latest row for its key. `on` and `how` are as for `nf.join`.

    `columns` lists the fields to copy, or maps them to new names. By default all but the key are copied.

    >>> from dataclasses import make_dataclass
    >>> from notebookflow import source
    >>> shops = source("shops", make_dataclass("Shop", [("shop", str), ("city", str)]))
    >>> Sale = make_dataclass("Sale", [("shop", str), ("amount", int)])
    >>> list(merge("located", Sale, catalog=shops, on="shop").emits.model_fields)
    ['shop', 'amount', 'city']
    """
    declare = join(
        name=name,
        catalog=catalog,
        on=on,
        key=key,
        catalog_key=catalog_key,
        how=how,
        on_error=on_error,
        middleware=middleware,
    )
    columns = [columns] if isinstance(columns, str) else columns
    if columns is not None:
        columns = dict(columns) if isinstance(columns, Mapping) else {each: each for each in columns}
    stage = Merge(**vars(declare(no_handler)), event=event, columns=columns)
    _ = stage.returns  # A mistake is reported in the cell that made it.
    return stage
