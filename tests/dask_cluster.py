"""A real Dask cluster on loopback. Its workers are processes, and can import what the tests can."""

from contextlib import contextmanager

from real_parts import needs_module


@contextmanager
def running_cluster():
    needs_module("distributed")
    from distributed import Client, LocalCluster

    # The default dashboard listens on every interface, and a cluster without processes looks up an outside address.
    with (
        LocalCluster(host="127.0.0.1", dashboard_address=None, n_workers=2, threads_per_worker=1, processes=True) as c,
        Client(c, set_as_default=False) as client,
    ):
        yield client
