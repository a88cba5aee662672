"""Calls a library for another CPU, in an emulator, as if it were loaded here. So the ordinary tests can run it.

Structs have the same layout on both. Each call takes along the memory that its arguments lead to, and brings it back.
"""

import ctypes
import shlex
import struct
import subprocess
from functools import partial

import numpy as np
from torch import Tensor

from mmserve.backends.cpu import memory
from mmserve.backends.cpu.build import SOURCES
from mmserve.backends.cpu.library import ffi, read_header

NUM_ARGUMENTS = 6
ALIGNMENT = 64


class Regions:
    """Every tensor and struct whose address may have been given to C. It keeps them alive, so none overlap."""

    def __init__(self, monkeypatch):
        self._sizes = {}
        self._owners = []
        self.structs = set()
        data_ptr, new = Tensor.data_ptr, ffi.new

        def record_tensor(tensor):
            storage = tensor.untyped_storage()
            self._add(storage.data_ptr(), storage.nbytes(), storage)
            return data_ptr(tensor)

        def record_struct(*arguments):
            made = new(*arguments)
            self.structs.add(address_of(made))
            self._add(address_of(made), len(ffi.buffer(made)), made)
            return made

        monkeypatch.setattr(Tensor, "data_ptr", record_tensor)
        monkeypatch.setattr(ffi, "new", record_struct)
        monkeypatch.setattr(memory, "SLAB_BYTES", 0)

    def _add(self, start, size, owner):
        self._sizes[start] = size
        self._owners.append(owner)

    def finder(self):
        """From an address to the start and size of its region, or None."""
        starts = np.array(sorted(self._sizes), np.int64)

        def find(address):
            start = int(starts[starts.searchsorted(address, "right") - 1]) if len(starts) else 0
            return (start, self._sizes[start]) if 0 <= address - start < self._sizes.get(start, 0) else None

        return find


def address_of(pointer):
    return int(ffi.cast("intptr_t", pointer))


class Message:
    def __init__(self, regions, arguments):
        self._regions = regions
        self._find = regions.finder()
        self.data = bytearray(
            struct.pack(f"{NUM_ARGUMENTS}q", *(*arguments, *[0] * NUM_ARGUMENTS)[:NUM_ARGUMENTS])
        )
        self.offsets = {}  # of each region in `data`
        self.pointers = []  # the indices of those words of `data`
        self._follow(0, len(self.data))
        self.places = self._append(np.array(self.pointers, np.int64).tobytes()) // 8
        self._append(b"")

    def _append(self, data):
        self.data += bytes(-len(self.data) % ALIGNMENT)
        self.data += data
        return len(self.data) - len(data)

    def _follow(self, start, size):
        """Any word whose value lies in a region is taken for a pointer."""
        for at in range(start, start + size - 7, 8):
            [address] = struct.unpack_from("q", self.data, at)
            if not (region := self._find(address)):
                continue
            if region not in self.offsets:
                self.offsets[region] = self._append(ctypes.string_at(*region))
                if region[0] in self._regions.structs:
                    self._follow(self.offsets[region], region[1])
            struct.pack_into("q", self.data, at, self.offsets[region] + address - region[0])
            self.pointers.append(at // 8)


class EmulatedLibrary:
    """Stands for both `Library` and its `c`."""

    def __init__(self, command, monkeypatch):
        read_header()
        self.instruction_set = "emulated"
        self.c = self
        self._header = (SOURCES / "kernels.h").read_text()
        self._constants = ffi.dlopen(None)
        self._regions = Regions(monkeypatch)
        self.process = subprocess.Popen(shlex.split(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._features = bytearray(self._exchange("mm_features", []))
        self.features = ffi.from_buffer("Features *", self._features)

    def __getattr__(self, name):
        return partial(self._call, name) if name.startswith("mm_") else getattr(self._constants, name)

    def _call(self, name, *arguments):
        result = self._exchange(
            name, [each if isinstance(each, int) else address_of(each) for each in arguments]
        )
        return struct.unpack_from("q" if f"int64_t {name}(" in self._header else "i", result)[0]

    def _exchange(self, name, arguments):
        message = Message(self._regions, arguments)
        request = struct.pack(
            "40s3q", name.encode(), len(message.data), message.places, len(message.pointers)
        )
        self.process.stdin.write(request + message.data)
        self.process.stdin.flush()
        result, data = (self.process.stdout.read(size) for size in (16, len(message.data)))
        assert len(data) == len(message.data), f"the emulator has ended in {name}"
        for (start, size), offset in message.offsets.items():
            # Not what the kernel left alone, which another thread may have written meanwhile.
            if (
                start not in self._regions.structs
                and data[offset : offset + size] != message.data[offset : offset + size]
            ):
                ctypes.memmove(start, data[offset : offset + size], size)
        return result
