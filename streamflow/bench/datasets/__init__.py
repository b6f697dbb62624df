"""How soon large datasets start, and how fast tar shards are: `python -m streamflow.bench.datasets`."""
