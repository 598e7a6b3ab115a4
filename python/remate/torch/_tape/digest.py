"""Sums up a storage's bytes, to notice a kernel that writes behind the dispatcher."""

import torch

from remate.torch._measure import simulation

_COLUMNS = 251  # a prime, so that swapping the rows of a tensor changes the sums


def digest_of(storage: torch.UntypedStorage) -> int:
    if simulation.thread.current:
        return 0
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    whole = len(data) - len(data) % (8 * _COLUMNS)
    sums = data[:whole].view(torch.int64).view(-1, _COLUMNS).sum(0).tolist() if whole else []
    return hash((*sums, *data[whole:].tolist()))
