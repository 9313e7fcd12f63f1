"""A small flow behind a real loopback socket."""

from contextlib import contextmanager
from typing import ClassVar

import httpx
from pydantic import BaseModel, NonNegativeInt

import notebookflow as nf

JSON = {"content-type": "application/json"}


class Entry(BaseModel):
    event_type: ClassVar[str] = "bank.entry"
    cents: NonNegativeInt
    note: str | None = None


def entry(cents, **more):
    return {"event_type": "bank.entry", "data": {"cents": cents}, **more}


def flow_of(folder, event=Entry, then=None, name="bank", **inbox):
    source = nf.source("tx", event, nf.inbox(**inbox))
    return nf.Flow(name, source >> then if then else source, journals=folder)


@contextmanager
def served(run, routes=None, **options):
    with (
        run,
        nf.serve(run, routes or {"/tx": "tx"}, port=0, **options) as server,
        client_of(server.url) as client,
    ):
        yield client


def client_of(url):
    return httpx.Client(base_url=url, trust_env=False, verify=False)  # Loading certificates is slow, and this is HTTP.


def cents(run):
    return run.archive.frame("tx")["cents"].tolist()


def faults(response):
    return [(error["index"], error["field"]) for error in response.json()["errors"]]
