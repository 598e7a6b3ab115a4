"""Offloading from the CPU: a storage is mapped from a file, and a move pages it in or out."""

import torch

from remate import _core
from remate.torch._compat import private, profiler
from remate.torch._measure import meter
from remate.torch._memory.offload.place import Home, Place, Storage, bytes_in, has_other_users

_ALLOCATOR_ALIGNMENT = 64


class _Mapped(Home):
    def __init__(self, place: Place, file: _core.OffloadFile, storage: Storage) -> None:
        super().__init__(place)
        self._extent = _core.Extent(file, storage.nbytes(), storage.data_ptr())
        self._stand_in: torch.Tensor | None = None

    def _is_mapped(self, storage: Storage) -> bool:
        return storage.data_ptr() == self._extent.address

    def is_away(self, storage: Storage) -> bool:
        return self._is_mapped(storage) and not self._extent.is_in

    def is_in_heap(self, storage: Storage) -> bool:
        return not self._is_mapped(storage)

    def may_overlap(self, storage: Storage) -> bool:
        """A store copies only before the storage is mapped, and that copy could miss a write."""
        return self._is_mapped(storage)

    def begin_store(self, storage: Storage) -> None:
        if self._is_mapped(storage):
            self._extent.begin_release()
        else:
            self._extent.begin_write(storage.data_ptr())

    def finish_store(self, storage: Storage) -> None:
        if self._is_mapped(storage):
            self._note_out(storage)
            self._extent.release()
            return
        self._extent.finish_write(storage.data_ptr())
        if not storage.resizable():  # the pages may be a mapped checkpoint's, which stay mapped
            _core.page_out(storage.data_ptr(), storage.nbytes())
        private.swap_data(storage, bytes_in(self._extent, storage.nbytes()).untyped_storage())

    def begin_load(self, storage: Storage, for_writing: bool) -> None:
        if self.is_away(storage):
            self._note_in(storage)
            self._extent.begin_load(for_writing)

    def finish_load(self, storage: Storage) -> None:
        self._extent.wait()
        if self.is_away(storage):  # the op's own page faults bring in what it reads
            self._note_in(storage)
            self._extent.enter()

    def restore(self, storage: Storage, users: int) -> bool:
        if not self._is_mapped(storage):
            return True
        # An address less aligned than the allocator's may change a kernel's rounding, so keep it.
        if has_other_users(storage, users) or storage.data_ptr() % _ALLOCATOR_ALIGNMENT:
            self.finish_load(storage)
            return False
        self.finish_store(storage)
        own = torch.UntypedStorage(storage.nbytes(), device="cpu")
        self._extent.read(own.data_ptr())
        private.swap_data(storage, own)
        return True

    def _note_in(self, storage: Storage) -> None:
        """Allocates an untouched block for the pages, since a profiler sees only the allocator."""
        if profiler.profiler_is_on():
            self._stand_in = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu")

    def _note_out(self, storage: Storage) -> None:
        if self._extent.is_in and self._stand_in is None:
            meter.meter_for(self.place.device).note(-storage.nbytes())
        self._stand_in = None


class MappedFile(Place):
    file: _core.OffloadFile

    def new_home(self, storage: Storage) -> Home:
        return _Mapped(self, self.file, storage)

    def measure_bandwidth(self, size: int) -> _core.Bandwidth:
        return _core.measure_bandwidth(self.file, size)
