"""The rows of a batch of ids, whether they come from servers or from a local copy."""
