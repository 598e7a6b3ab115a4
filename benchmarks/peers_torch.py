"""The ways to save memory in PyTorch."""

import copy
import gc
import hashlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic algorithms

import torch
import torch._functorch.config
from peers_torch_models import MODELS
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import remate.torch

aten = torch.ops.aten
Step = Callable[[], object]

PRODUCTS = [
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
]


class Subject:
    def __init__(self, name: str, device: str) -> None:
        torch.manual_seed(0)
        torch.compiler.reset()
        if device != "cpu":
            # The U-Net's loss has no deterministic kernel, but its gradient does not vary.
            torch.use_deterministic_algorithms(True, warn_only=name == "U-Net")
            torch.utils.deterministic.fill_uninitialized_memory = False
        model, self._blocks, x, y = MODELS[name](device != "cpu")
        self._start = copy.deepcopy(model.state_dict())
        self._model, self._x, self._y = model.to(device), x.to(device), y.to(device)
        self._optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        self._precision = partial(torch.autocast, "cuda", torch.bfloat16, enabled=device != "cpu")
        self.is_language_model = name in ("GPT", "Llama")

    def reset(self) -> None:
        self._model.load_state_dict(self._start)
        self._optimizer.state.clear()
        torch.manual_seed(1)

    def digest(self) -> bytes:
        state = self._model.state_dict().values()
        return hashlib.sha256(b"".join(each.cpu().numpy().tobytes() for each in state)).digest()

    def _held_bytes(self) -> int:
        if self._x.is_cuda:  # with cuBLAS's workspaces
            return torch.cuda.memory_stats()["requested_bytes.all.current"]
        state = [each for own in self._optimizer.state.values() for each in own.values()]
        tensors = (*self._model.parameters(), *self._model.buffers(), *state, self._x, self._y)
        return sum(each.nbytes for each in tensors)

    def floor_bytes(self) -> int:
        return self._held_bytes() + sum(each.nbytes for each in self._model.parameters())

    def peak_of(self, step: Step) -> int:
        gc.collect()
        return self._held_bytes() + remate.torch.measure(step).added_bytes

    def _loss(self) -> torch.Tensor:
        return cross_entropy(self._model(self._x), self._y)

    def _loop(self, compute_loss: Callable[[], torch.Tensor]) -> Step:
        def step() -> float:
            with self._precision():
                loss = compute_loss()
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            return loss.item()

        return step

    def plain(self) -> Step:
        return self._loop(self._loss)

    def _checkpointed(self, every: int, **options: Any) -> Step:
        def loss() -> torch.Tensor:
            blocks = self._blocks[::every]
            for block in blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)
            try:
                return self._loss()
            finally:
                for block in blocks:
                    del block.forward

        return self._loop(loss)

    def _compiled(self, backend: str, share: float) -> Step:
        # Dynamo caches by backend, so each way needs one of its own.
        def own_backend(module: torch.fx.GraphModule, inputs: Any) -> Any:
            with torch._functorch.config.patch(activation_memory_budget=share):
                return torch._dynamo.lookup_backend(backend)(module, inputs)

        return self._loop(torch.compile(self._loss, backend=own_backend, fullgraph=True))

    def peers(self) -> dict[str, Callable[[], Step]]:
        keeping_products = partial(create_selective_checkpoint_contexts, PRODUCTS)
        without_inductor = "aot_eager_decomp_partition"
        return {
            "checkpoint every block": partial(self._checkpointed, 1),
            "checkpoint every second block": partial(self._checkpointed, 2),
            "selective checkpointing": partial(self._checkpointed, 1, context_fn=keeping_products),
            "memory budget 0.5": partial(self._compiled, without_inductor, 0.5),
            "memory budget 0.5, Inductor": partial(self._compiled, "inductor", 0.5),
        }

    def remate(self, budget: int | str, **options: Any) -> tuple[Step, Any]:
        planned = remate.torch.compile_step(
            self._model, cross_entropy, self._optimizer, budget, verbose=0, **options
        )

        def step() -> float:
            with self._precision():
                return planned(self._x, self._y).item()

        return step, planned
