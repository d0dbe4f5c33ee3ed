"""`--state-dir`: what lets a server restart. docs/faults.md says what survives what."""
