"""`aiops status`."""
