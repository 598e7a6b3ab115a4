"""The device that trains: its free memory and its random generator."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from remate import _core
from remate._errors import UnsupportedError
from remate.torch._compat import distributed

_BOOKKEEPING_BYTES = 32 * 1024  # generator states and scalars that Dynamo and the optimizer make
# cuBLAS keeps a workspace of up to 32 MiB for each thread, and backward has a thread of its own.
_CUDA_LIBRARY_BYTES = 68 * 2**20


def training_device(tensors: Iterable[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}
    if len(devices) > 1 or any(device.type not in ("cuda", "meta") for device in devices):
        names = ", ".join(sorted(map(str, devices)))
        raise UnsupportedError(f"Remate plans for the CPU or for one CUDA device, not for {names}")
    return devices.pop() if devices else torch.device("cpu")


def overhead_bytes(device: torch.device) -> int:
    return _BOOKKEEPING_BYTES + (_CUDA_LIBRARY_BYTES if device.type == "cuda" else 0)


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _core.free_host_bytes() // distributed.ranks_on_this_host()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return reachable - torch.cuda.memory_allocated(device)


def kernel_setting(device: torch.device) -> str:
    """What chooses an op's kernel, besides its arguments."""
    backends: Any = torch.backends  # its modules make their attributes as they load
    parts = [torch.__version__, torch.get_num_threads(), backends.mkldnn.enabled]
    parts += [torch.are_deterministic_algorithms_enabled(), backends.mkldnn.matmul.fp32_precision]
    if device.type == "cuda":
        cudnn = backends.cudnn
        parts += [torch.cuda.get_device_name(device), backends.cuda.matmul.fp32_precision]
        parts += [cudnn.version(), cudnn.enabled, cudnn.benchmark, cudnn.deterministic]
        parts.append(cudnn.conv.fp32_precision)
    return repr(parts)


def forked_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator
