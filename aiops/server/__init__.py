"""One shard of the parameter server. Run it with `python -m aiops.server`."""
