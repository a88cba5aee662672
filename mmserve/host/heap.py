"""This process's heap."""

import ctypes


def return_freed_memory() -> None:
    """glibc keeps the holes in its heap unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
