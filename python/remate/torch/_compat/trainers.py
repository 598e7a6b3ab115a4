"""What the trainers of other libraries are doing, as far as it takes memory."""

import sys
from types import FrameType

import torch

from remate.torch._compat import private


def is_in_accelerate_loop() -> bool:
    """Whether accelerate is iterating over a data loader, as under Hugging Face's Trainer."""
    state = sys.modules.get("accelerate.state")
    return bool(state and state.GradientState._shared_state and state.GradientState().in_dataloader)


def is_lightning(model: torch.nn.Module) -> bool:
    packages = (sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning"))
    return any(isinstance(model, package.LightningModule) for package in packages if package)


def accumulated_batches() -> list[list[torch.Tensor]]:
    """Reads from Trainer's frame the current update's batches, which it fetches all at once."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_trainers = frame.f_globals.get("__name__") == "transformers.trainer"
        if is_trainers and "batch_samples" in frame.f_code.co_varnames:
            return [private.tensors_in(each) for each in frame.f_locals.get("batch_samples", ())]
        frame = frame.f_back
    return []
