"""`aiops status`, which shows the jobs and the load of running servers."""
