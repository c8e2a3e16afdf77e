"""Device memory: allocations at addresses that only kernels can follow, and the page table that they check."""

import ctypes
import mmap
import threading

import numpy as np

from .errors import Fault
from .layout import GLOBAL_START, NUM_PAGES, PAGE, PAGE_BITS, POISON, round_up

MAX_POISONED_BYTES = 64 << 20  # A larger allocation is poisoned only this far, so that the rest is free until touched.
_MIN_MAPPED_BYTES = 1 << 20

_lock = threading.Lock()
_next_page = 1


def reserve_addresses(num_bytes):
    """Returns addresses that this process has never used, with an unused page on each side."""
    global _next_page
    with _lock:
        first, end = _next_page, _next_page + (num_bytes >> PAGE_BITS) + 2
        if end > NUM_PAGES:
            raise MemoryError(f"The emulator has no device addresses left for {num_bytes} bytes.")
        _next_page = end
    return GLOBAL_START + (first << PAGE_BITS)


def untouched_bytes(num_bytes):
    """Returns zeros that take no memory until they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
    return np.frombuffer(mmap.mmap(-1, num_bytes, flags=flags), np.uint8)


class Memory:
    def __init__(self):
        self.pages = untouched_bytes(NUM_PAGES * PAGE.itemsize).view(PAGE)
        self.pages_address = self.pages.ctypes.data
        self._arrays = {}  # all that kernels can reach, by device address
        self._allocated = set()
        self._attached = set()
        self.used_bytes = 0

    def allocate(self, num_bytes):
        if num_bytes <= 0:
            raise Fault(f"An allocation cannot have {num_bytes} bytes.")
        address = reserve_addresses(num_bytes)
        padded = round_up(num_bytes, 16)
        array = untouched_bytes(padded) if padded >= _MIN_MAPPED_BYTES else np.empty(padded, np.uint8)
        array[:MAX_POISONED_BYTES].view(np.uint64).fill(POISON)
        self.map(address, array[:num_bytes])
        self._allocated.add(address)
        self.used_bytes += num_bytes
        return address

    def free(self, address):
        self.used_bytes -= self._unmap(address, self._allocated, "a live allocation")

    def attach(self, host_address, num_bytes):
        """Lets kernels reach host memory, which must stay valid until `detach`. Returns its device address."""
        address = reserve_addresses(num_bytes + 256) + host_address % 256
        self.map(address, np.frombuffer((ctypes.c_uint8 * num_bytes).from_address(host_address), np.uint8))
        self._attached.add(address)
        return address

    def detach(self, address):
        self._unmap(address, self._attached, "attached host memory")

    def view(self, address, num_bytes):
        start = int(self.pages[_page_of(address)]["start"])
        array = self._arrays.get(start)
        if array is None or num_bytes < 0 or not 0 <= address - start <= len(array) - num_bytes:
            raise Fault(f"{num_bytes} bytes at {address:#x} are not inside one allocation: {self.describe(address)}.")
        return array[address - start :][:num_bytes]

    def map(self, address, array):
        """Puts an array of bytes at addresses that `reserve_addresses` gave."""
        if address not in self._arrays:
            self._arrays[address] = array
            self._pages_of(address)[:] = (address, len(array), array.ctypes.data, 0)

    def describe(self, address):
        """Says where an address lies, for a fault's message."""
        distances = {at: max(at - address, address - at - len(array)) for at, array in list(self._arrays.items())}
        start = min(distances, key=distances.get, default=None)
        if start is None or distances[start] >= 1 << PAGE_BITS:
            return "no live allocation is near"
        return f"that is offset {address - start} of the {len(self._arrays[start])} bytes at {start:#x}"

    def _pages_of(self, address):
        return self.pages[_page_of(address) : _page_of(address + max(len(self._arrays[address]) - 1, 0)) + 1]

    def _unmap(self, address, owners, what):
        if address not in owners:
            raise Fault(f"{address:#x} is not the start of {what}.")
        owners.remove(address)
        self._pages_of(address)[:] = 0
        return len(self._arrays.pop(address))


def _page_of(address):
    return (address >> PAGE_BITS) % NUM_PAGES
