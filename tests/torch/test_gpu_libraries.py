"""The workspaces and the generator of a simulated GPU."""

import os
from types import SimpleNamespace

import pytest
import torch

from remate import UnsupportedError
from remate.torch._memory import devices
from torch_meters import CPU, GPU, KIB, MIB


@pytest.fixture
def old_release(monkeypatch):
    """It cannot be asked for the size of a workspace."""
    monkeypatch.delattr("torch.backends.cuda.cublas_workspace_size", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    for name in [name for name in os.environ if "BLAS" in name and "_WORKSPACE_" in name]:
        monkeypatch.delenv(name)


def library_bytes():
    return devices.overhead_bytes(GPU) - devices.overhead_bytes(CPU)


@pytest.mark.parametrize(
    ("architecture", "variables", "kib_per_thread"),
    [
        (8, {}, 8320 + 1024),
        (9, {}, 32768 + 1024),
        (8, {"CUBLAS_WORKSPACE_CONFIG": ":65536:2:16:8"}, 131200 + 1024),
        (9, {"CUBLAS_WORKSPACE_CONFIG": ":0:0", "CUBLASLT_WORKSPACE_SIZE": "4096"}, 4096),
        (9, {"CUBLAS_WORKSPACE_CONFIG": "big", "CUBLASLT_WORKSPACE_SIZE": "big"}, 32768 + 1024),
        (9, {"HIPBLAS_WORKSPACE_CONFIG": ":16:8", "HIPBLASLT_WORKSPACE_SIZE": "1"}, 32768 + 1024),
        ("gfx942:sramecc+:xnack-", {}, (128 + 76) * 1024),
        ("gfx90a", {}, (32 + 76) * 1024),
        ("gfx950", {"ROCBLAS_WORKSPACE_CONFIG": ":16:8", "HIPBLASLT_WORKSPACE_SIZE": "2"}, 130),
        ("gfx950", {"CUBLASLT_WORKSPACE_SIZE": "1", "HIPBLASLT_WORKSPACE_SIZE": "2"}, 131073),
    ],
)
def test_blas_workspaces_follow_pytorchs_rules(
    old_release, monkeypatch, architecture, variables, kib_per_thread
):
    properties = SimpleNamespace(major=architecture, gcnArchName=architecture)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: properties)
    monkeypatch.setattr("torch.version.hip", "7.0" if isinstance(architecture, str) else None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert library_bytes() == 2 * kib_per_thread * KIB


def test_blas_workspaces_of_a_gpu_that_is_absent(old_release, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.hip", None)
    assert library_bytes() == 66 * MIB


@pytest.fixture
def workspaces(gpu, monkeypatch):
    """The sizes that a newer release reports."""
    sizes = {"cublas": 5 * MIB, "cublaslt": 2 * MIB}
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    for library in sizes:
        name = f"torch.backends.cuda.{library}_workspace_size"
        monkeypatch.setattr(name, lambda library=library: sizes[library], raising=False)
    return sizes


def test_pytorch_is_asked_for_its_blas_workspaces(workspaces):
    assert library_bytes() == 14 * MIB


def test_probes_are_not_shared_between_allocators_or_workspaces(gpu, workspaces, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_name", lambda _: "a GPU")
    monkeypatch.setattr("torch.backends.cudnn.version", lambda: 9)
    settings = [devices.kernel_setting(GPU), devices.kernel_setting(GPU)]
    gpu.backend = "cudaMallocAsync"
    settings.append(devices.kernel_setting(GPU))
    workspaces["cublas"] *= 2
    settings.append(devices.kernel_setting(GPU))
    assert len(set(settings)) == 3


@pytest.mark.parametrize(
    ("device", "index"), [("cuda", 1), (torch.device("cuda"), 1), ("cuda:0", 0), (GPU, 1)]
)
def test_a_gpus_generator_is_found_before_cuda_is_initialised(gpu, monkeypatch, device, index):
    generators = torch.Generator(), torch.Generator()
    monkeypatch.setattr("torch.cuda.default_generators", ())
    monkeypatch.setattr(
        "torch.cuda.init", lambda: setattr(torch.cuda, "default_generators", generators)
    )
    assert devices.generator(device) is generators[index]


def test_other_devices_generators():
    assert devices.generator("cpu") is devices.generator("meta") is torch.default_generator
    with pytest.raises(UnsupportedError, match="generator of mps"):
        devices.generator("mps")
