"""Offloading from a GPU: copies on streams of their own, to host memory that the GPU can address.

The thread that trains never waits. Its stream waits for a copy's event, and only then does the
storage change its pointer. A block goes back to the allocator in that stream's order too.
"""

import ctypes
import time

import torch

from remate import _core
from remate._errors import UnsupportedError
from remate.torch._compat import private
from remate.torch._memory.offload.place import Home, Place, Storage, bytes_in

_PAGEABLE_MEMORY_ACCESS = 88  # its number in the driver's enum CUdevice_attribute
_PROBE_BYTES = 16 * 2**20
_MOVE_SECONDS = 5e-6  # a move costs little, since the host queues copies while kernels run


def _as_bytes(storage: Storage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class _OnHost(Home):
    place: "HostMemory"

    def __init__(self, place: "HostMemory", storage: Storage) -> None:
        super().__init__(place)
        self._event: torch.cuda.Event | None = None
        self._is_in_use = False
        self._host = place.allocate(storage.nbytes())
        self._arriving: torch.Tensor | None = None

    def __del__(self) -> None:
        """Waits, since no memory may be reused while a copy or a queued kernel still reads it."""
        self._wait()
        if self._is_in_use:
            torch.cuda.current_stream(self.place.device).synchronize()

    def may_overlap(self, storage: Storage) -> bool:
        return self.place.overlaps_weights

    def is_away(self, storage: Storage) -> bool:
        return storage.data_ptr() == self._host.data_ptr()

    def _wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream(self.place.device).wait_event(self._event)
        self._event = None

    def begin_store(self, storage: Storage) -> None:
        """Copies even an unchanged storage, since a write through `.data` leaves no sign."""
        if not self.is_away(storage) and self._event is None:
            self._event = self.place.copy(self.place.stores, self._host, _as_bytes(storage))

    def finish_store(self, storage: Storage) -> None:
        self.begin_store(storage)
        self._wait()
        self._arriving, self._is_in_use = None, True
        if not self.is_away(storage):
            private.swap_data(
                storage,
                private.storage_at(self._host.data_ptr(), len(self._host), self.place.device),
            )

    def begin_load(self, storage: Storage, for_writing: bool) -> None:
        if self.is_away(storage) and self._arriving is None:
            block = torch.empty_like(self._host, device=self.place.device, pin_memory=False)
            self._event = self.place.copy(self.place.loads, block, self._host)
            self._arriving = block

    def finish_load(self, storage: Storage) -> None:
        self.begin_load(storage, False)
        self._wait()
        block, self._arriving = self._arriving, None
        if block is not None:
            private.swap_data(storage, block.untyped_storage())
            self._is_in_use = False

    def restore(self, storage: Storage, users: int) -> bool:
        self.finish_load(storage)
        self._is_in_use = True  # kernels that are already queued may read the host's copy
        return True


def _reads_pageable_memory(device: torch.device) -> bool:
    answer = ctypes.c_int(0)
    query = ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute
    return query(ctypes.byref(answer), _PAGEABLE_MEMORY_ACCESS, device.index) == 0 and bool(answer)


class HostMemory(Place):
    """A GPU's place: pinned host memory, or a mapping of the offload file if there is one."""

    def __init__(self, device: torch.device, file: _core.OffloadFile | None) -> None:
        super().__init__(device, file)
        self.overlaps_weights = True
        self.loads, self.stores = torch.cuda.Stream(device), torch.cuda.Stream(device)
        if file is not None and (torch.version.hip or not _reads_pageable_memory(device)):
            raise UnsupportedError(
                f"{device} cannot address a mapped file, which takes a driver with heterogeneous "
                'memory management (HMM): use offload="cpu"'
            )

    def allocate(self, size: int) -> torch.Tensor:
        if self.file is None:
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        return bytes_in(_core.Extent(self.file, size, 0), size)

    def copy(
        self, stream: torch.cuda.Stream, target: torch.Tensor, source: torch.Tensor
    ) -> torch.cuda.Event:
        """Queues a copy that starts after the kernels queued so far, and returns its event."""
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        event: torch.cuda.Event = stream.record_event()
        return event

    def new_home(self, storage: Storage) -> Home:
        return _OnHost(self, storage)

    def measure_bandwidth(self, size: int) -> _core.Bandwidth:
        host = self.allocate(min(_PROBE_BYTES, max(_core.LEAST_MOVED_BYTES, size // 16)))
        block = torch.empty(len(host), dtype=torch.uint8, device=self.device)

        def rate(target: torch.Tensor, source: torch.Tensor) -> float:
            torch.cuda.synchronize(self.device)
            start = time.perf_counter()
            self.copy(self.loads, target, source).synchronize()
            return len(host) / (time.perf_counter() - start)

        store, load = (
            max(rate(*pair) for _ in range(3)) for pair in ((host, block), (block, host))
        )
        return _core.Bandwidth(load, store, store, _MOVE_SECONDS)
