"""Brings the caller's arrays, wherever they live, to and from memory that a socket can use."""

from aiops.device.arrays import AnyArray, Flat, address, flattened, is_foreign, readable, writable
from aiops.device.host import Destination, HostDestination, wire_dtype
from aiops.device.libraries import DeviceArray, DeviceSpan, concatenated
from aiops.device.staging import DeviceDestination, Staging
from aiops.device.uploader import Uploader

__all__ = [
    "AnyArray",
    "Destination",
    "DeviceArray",
    "DeviceDestination",
    "DeviceSpan",
    "Flat",
    "HostDestination",
    "Staging",
    "Uploader",
    "address",
    "concatenated",
    "flattened",
    "is_foreign",
    "readable",
    "wire_dtype",
    "writable",
]
