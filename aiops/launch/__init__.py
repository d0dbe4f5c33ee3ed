"""Starts servers and trainers: on this machine, under torchrun, or on Ray."""
