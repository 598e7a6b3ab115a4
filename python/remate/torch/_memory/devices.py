"""The device that trains: its free memory, its libraries' share and its random generator."""

import os
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from remate import _core
from remate._errors import UnsupportedError
from remate.torch import _ops
from remate.torch._compat import distributed
from remate.torch._measure import simulation

_BOOKKEEPING_BYTES = 32 * 1024  # generator states and scalars that Dynamo and the optimizer make
_BLAS_THREADS = 2  # each thread has its own workspaces, and backward has a thread of its own
_KIB, _MIB = 2**10, 2**20


def training_device(tensors: Iterable[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}
    if len(devices) > 1 or any(device.type not in ("cuda", "meta") for device in devices):
        names = ", ".join(sorted(map(str, devices)))
        raise UnsupportedError(f"Remate plans for the CPU or for one CUDA device, not for {names}")
    return devices.pop() if devices else torch.device("cpu")


def _target(device: torch.device) -> torch.device:
    """Returns the device that is planned for. In a dry run that need not be the tensors' device."""
    return simulation.thread.current.target if simulation.thread.current else device


def is_for_gpu(device: torch.device) -> bool:
    return _target(device).type == "cuda"


def with_index(device: torch.device) -> torch.device:
    """A CUDA device with no index is the current one."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _default_blas_bytes(device: torch.device) -> int:
    """PyTorch's default size for a BLAS workspace, or the largest default if there is no GPU."""
    gpu = torch.cuda.get_device_properties(device) if torch.cuda.is_available() else None
    if torch.version.hip:
        return (128 if gpu is None or gpu.gcnArchName.startswith(("gfx94", "gfx95")) else 32) * _MIB
    return 32 * _MIB if gpu is None or gpu.major >= 9 else 8 * _MIB + 128 * _KIB


def _library_variable(suffix: str, rocm_libraries: Iterable[str]) -> str:
    """Reads a cuBLAS environment variable. On ROCm its other names count too, after CUDA's."""
    names = [f"{library}{suffix}" for library in ("CU", *rocm_libraries)]
    known = names if torch.version.hip else names[:1]
    return next((os.environ[name] for name in known if name in os.environ), "")


def _workspace_bytes(device: torch.device) -> tuple[int, int]:
    """The sizes of one workspace for BLAS and one for BLASLt."""
    backend: Any = torch.backends.cuda
    if hasattr(backend, "cublas_workspace_size") and torch.cuda.is_available():
        with torch.cuda.device(device):
            return backend.cublas_workspace_size(), backend.cublaslt_workspace_size()
    # Older releases cannot be asked, so this follows their rules. Sizes are given in KiB.
    pairs = re.findall(r":(\d+):(\d+)", _library_variable("BLAS_WORKSPACE_CONFIG", ["HIP", "ROC"]))
    configured = sum(int(size) * int(count) for size, count in pairs) * _KIB
    blas = configured if pairs else _default_blas_bytes(device)
    if size := re.match(r"\s*\+?\d+", _library_variable("BLASLT_WORKSPACE_SIZE", ["HIP"])):
        return blas, int(size[0]) * _KIB
    return blas, (76 if torch.version.hip else 1) * _MIB


def _library_bytes(device: torch.device) -> int:
    """Counts each thread's BLAS workspaces, since PyTorch does not say which are kept or shared."""
    return _BLAS_THREADS * sum(_workspace_bytes(device))


def overhead_bytes(device: torch.device) -> int:
    return _BOOKKEEPING_BYTES + (_library_bytes(_target(device)) if is_for_gpu(device) else 0)


def rounding(device: torch.device) -> _core.Rounding:
    return _core.Rounding.CUDA if is_for_gpu(device) else _core.Rounding.NONE


def rounding_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """The most that the allocator's rounding adds to the size of these tensors."""
    parts = [
        part
        for each in tensors
        if is_for_gpu(each.device)
        for part in _ops.dense_parts(each) or [each]
    ]
    return sum(_core.block_bytes(each.nbytes, _core.Rounding.CUDA) - each.nbytes for each in parts)


def stop_cudnn_trials(device: torch.device) -> bool:
    """Turns off `cudnn.benchmark`, whose trials take all free memory. Returns whether it was on."""
    if was_on := device.type == "cuda" and torch.backends.cudnn.benchmark:
        torch.backends.cudnn.benchmark = False
    return bool(was_on)


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _core.free_host_bytes() // distributed.ranks_on_this_host()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return reachable - torch.cuda.memory_allocated(device)


def kernel_setting(device: torch.device) -> str:
    """Describes the settings that choose an op's kernel and how its memory is measured."""
    backends: Any = torch.backends  # its modules make their attributes as they load
    parts = [torch.__version__, torch.get_num_threads(), backends.mkldnn.enabled]
    parts += [torch.are_deterministic_algorithms_enabled(), backends.mkldnn.matmul.fp32_precision]
    if device.type == "cuda":
        cudnn = backends.cudnn
        parts += [torch.cuda.get_device_name(device), backends.cuda.matmul.fp32_precision]
        parts += [cudnn.version(), cudnn.enabled, cudnn.deterministic]
        parts += [cudnn.conv.fp32_precision, torch.cuda.get_allocator_backend()]
        parts += [backends.cuda.preferred_blas_library(), _workspace_bytes(device)]
    return repr(parts)


def forked_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def generator(device: torch.device | str) -> torch.Generator:
    """Returns the default generator of `device`. The meta device draws nothing, so any will do."""
    device = torch.device(device)
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    if device.type != "cuda":
        raise UnsupportedError(
            f"Remate cannot rewind the generator of {device}: draw on the CPU or on a CUDA device"
        )
    torch.cuda.init()  # there are no generators until then
    return torch.cuda.default_generators[with_index(device).index]
