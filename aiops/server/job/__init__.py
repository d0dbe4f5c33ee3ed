"""Trainers, rounds and agreement between shards. Nothing here does I/O or reads a clock."""
