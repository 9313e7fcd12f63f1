"""A real Dask cluster on loopback. Its workers are processes, and can import what the tests can."""

from contextlib import contextmanager

from real_parts import needs_module


@contextmanager
def running_cluster():
    needs_module("distributed")
    from distributed import Client, LocalCluster

    # The default dashboard listens on every interface, and a cluster without processes looks up an outside address.
    # Even with no dashboard the scheduler serves HTTP, on 8787 unless told; a second cluster would then warn.
    options = {"n_workers": 2, "threads_per_worker": 1, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(host="127.0.0.1", dashboard_address=None, processes=True, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client
