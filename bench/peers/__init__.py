"""One module per system measured. Each runs one workload, checks it and prints a JSON line."""
