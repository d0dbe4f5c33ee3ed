"""Starts servers and trainers: on this machine, under torchrun, or on Ray."""

from aiops.launch.executor import ParallelExecutor

__all__ = ["ParallelExecutor"]
