"""Hollow tensors, which have sizes but no known values. They share the same untouched pages."""

import mmap
import warnings

import torch

from remate.torch._compat import private
from remate.torch._layout import Layout

_MARK = "remate_is_hollow"
_MAP_NORESERVE = 0x4000
_CPU = torch.device("cpu")


def _zero_pages(size: int) -> torch.Tensor:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    try:
        pages = mmap.mmap(-1, size, flags)  # writable, in case an extension's kernel writes
    except OSError:  # read-only pages do not count against a limit on the process's data
        pages = mmap.mmap(-1, size, flags, mmap.PROT_READ)
    with warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(pages, dtype=torch.uint8)


class Hollows:
    def __init__(self) -> None:
        self._zeros = torch.empty(0, dtype=torch.uint8, device=_CPU)

    def storage(self, size: int) -> torch.UntypedStorage:
        """Returns a hollow storage. Code that reads it behind the dispatcher sees zeros."""
        if size == 0:
            return torch.UntypedStorage(0, device=_CPU)
        if size > len(self._zeros):
            self._zeros = _zero_pages(size)
        storage = private.storage_at(self._zeros.data_ptr(), size, _CPU)
        vars(storage)[_MARK] = self._zeros
        return storage

    def tensor(self, layout: Layout, size: int | None = None, offset: int = 0) -> torch.Tensor:
        """Returns a hollow tensor. `size` is the bytes of its storage."""
        return view_of(self.storage(layout.bytes if size is None else size), layout, offset)

    def forget(self, storage: torch.UntypedStorage) -> None:
        """Marks a real storage's values as unknown, because a write to it was skipped."""
        vars(storage).setdefault(_MARK, None)

    def is_known(self, tensor: torch.Tensor) -> bool:
        return _MARK not in vars(tensor.untyped_storage())


def view_of(storage: torch.UntypedStorage, layout: Layout, offset: int) -> torch.Tensor:
    tensor = torch.empty(0, dtype=layout.dtype, device=_CPU)
    return tensor.set_(storage, offset, layout.shape, layout.strides)
