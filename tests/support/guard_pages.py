"""Puts each allocation against a page that may not be touched, so a stray access is fatal."""

import ctypes
import mmap
import weakref

from uopc.runtime.cpu import memory

_mprotect = ctypes.CDLL(None).mprotect


def between_guard_pages(nbytes):
    """A mapping that holds NaNs, and the addresses at which `nbytes` touch each guard page."""
    page = mmap.PAGESIZE
    pages = max(nbytes + -nbytes % page, page)
    mapping = mmap.mmap(-1, pages + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(mapping)) + page
    ctypes.memset(start, 0xFF, pages)
    for guard in start - page, start + pages:
        assert _mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    return mapping, (start, start + pages - nbytes)


def guard_allocations(monkeypatch, side):
    """New memory begins at a guard page if `side` is 0, and ends at one if it is 1."""

    def allocate(self, nbytes):
        mapping, addresses = between_guard_pages(nbytes)
        # It has no `_block`, so it never joins the pool.
        self.address, self.nbytes = addresses[side], nbytes
        weakref.finalize(self, mapping.close)

    monkeypatch.setattr(memory.Memory, "__init__", allocate)
