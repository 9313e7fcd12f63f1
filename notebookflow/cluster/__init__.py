"""A whole flow on a Dask cluster, sharded by key. Each shard is an ordinary run over the events of its own keys."""
