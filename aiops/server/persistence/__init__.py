"""`--state-dir`: what lets a server restart. docs/guides/failures.md says what survives what."""
