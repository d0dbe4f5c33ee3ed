"""Backups of shards, and the agreement between servers on who holds them."""
