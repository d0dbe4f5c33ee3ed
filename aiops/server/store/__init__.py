"""A job's parameters and tables on one shard, and the memory that they take."""
