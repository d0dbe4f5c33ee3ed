"""Moves a running job onto other servers, and has its clients follow it there."""
