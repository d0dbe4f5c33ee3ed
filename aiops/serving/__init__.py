"""A local copy of a job's weights, which a mirror or a checkpoint fills."""
