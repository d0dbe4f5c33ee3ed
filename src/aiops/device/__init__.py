"""Brings the caller's arrays to and from the flat, contiguous form that sockets use."""

from aiops.device.host import Destination, as_array, flattened, wire_dtype

__all__ = ["Destination", "as_array", "flattened", "wire_dtype"]
