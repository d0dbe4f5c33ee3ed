"""`load()`: chooses what to take of a checkpoint, and streams that to the servers."""
