"""Runs a region of the model, and its backward, on fake tensors to learn what eager would do."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from remate._core import Phase
from remate._errors import UnsupportedError
from remate.torch._compat import compiler, private
from remate.torch._layout import Layout
from remate.torch._trace.aliasing import check_written_inputs, own_gradients, settle_statistics
from remate.torch._trace.channels_last import ChannelsLast
from remate.torch._trace.known_calls import doubt_about
from remate.torch._trace.nodes import Trace, Value
from remate.torch._trace.overwriting import offer_overwrites
from remate.torch._trace.recorder import Recorder
from remate.torch._trace.region import InexactError, NotOneGraphError, Region, under_autocast
from remate.torch._trace.rewrites import fuse_losses, narrow_masks
from remate.torch._trace.splitting import find_heads

Tangents = dict[int, Layout]
"""The layout of each gradient that the caller supplies, by the position of its output."""

_MODEL_PATH = "L['args'][0]"  # Dynamo's name for the model, in a step that has a loss


def mark_loss(loss: torch.Tensor) -> torch.Tensor:
    """Says which tensor of a region is the loss."""
    return loss.clone()


torch.compiler.allow_in_graph(mark_loss)


class _Interpreter(torch.fx.Interpreter):
    """Runs Dynamo's graph, checks each call, and tells the recorder which layer is running."""

    def __init__(
        self,
        module: torch.fx.GraphModule,
        recorder: Recorder,
        is_strict: bool,
        exact: bool = True,
        channels_last: bool = False,
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.loss: torch.Tensor | None = None
        self._recorder, self._is_strict = recorder, is_strict
        self.heads = find_heads(module.graph)
        self._split = {} if exact else self.heads
        self._unused = {node for head in self._split.values() for node in head.nodes}
        self._channels = ChannelsLast(module.graph) if channels_last else None
        self._has_loss = any(node.target is mark_loss for node in module.graph.nodes)

    def run_node(self, node: torch.fx.Node) -> Any:
        if compiler.is_checkpoint(node):
            return self._run_checkpoint(node)
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        self._recorder.layer = _layer_name(paths[-1]) if paths else ""
        if self._has_loss and not any(path.startswith(_MODEL_PATH) for path in paths):
            self._recorder.layer = "loss"
        self._vet(node)
        first = private.next_backward_number()
        result = self._run_or_split(node)
        origin = self._recorder.layer, self._recorder.is_known
        for number in range(first, private.next_backward_number()):
            self._recorder.origin_of_backward[number] = origin
        if node.target is mark_loss:
            self.loss = result
        return result

    def _run_checkpoint(self, node: torch.fx.Node) -> Any:
        """Runs a checkpoint as a plain call, since the plan chooses what to recompute."""
        (body, *arguments), options = self.fetch_args_kwargs_from_env(node)
        if self._is_strict and options.get("use_reentrant") is not False:
            # A reentrant checkpoint sums its inner gradients first, which rounds differently.
            raise InexactError("it has a checkpoint without use_reentrant=False")
        first = len(self._recorder.nodes)
        result = _Interpreter(body, self._recorder, self._is_strict).run(*arguments)
        inside = self._recorder.nodes[first:]
        changed = {value.storage for each in inside for value in each.writes + each.statistics}
        if self._is_strict and changed.difference(*(each.outputs for each in inside)):
            raise InexactError("a checkpoint changes a buffer, and eager mode does that twice")
        return result

    def _vet(self, node: torch.fx.Node) -> None:
        doubt = None
        if node.op.startswith("call") and node.target is not mark_loss:
            doubt = doubt_about(node.target, *self.fetch_args_kwargs_from_env(node))
        if doubt and self._is_strict:
            raise InexactError(f"{self._recorder.layer or 'the model'} calls {doubt}")
        self._recorder.is_known = doubt is None

    def _run_or_split(self, node: torch.fx.Node) -> Any:
        if node in self._split:
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            return self._split[node].loss(*args, **kwargs)
        if self._channels and node.op == "call_function" and node not in self._unused:
            return self._channels.run(node, *self.fetch_args_kwargs_from_env(node))
        if node not in self._unused:
            return super().run_node(node)
        for head in self._split.values():
            if node is head.nodes[0]:
                head.operands = self.fetch_args_kwargs_from_env(node)[0]
        self._recorder.is_paused = True  # only the result's sizes and type are read
        result = super().run_node(node)
        self._recorder.is_paused = False
        torch.clear_autocast_cache()
        return result


def _layer_name(path: str) -> str:
    """From Dynamo's "L['model'].blocks.0" to "blocks.0"."""
    parts = re.findall(r"[^.\[\]']+", path.partition(".")[2])
    return ".".join(each for each in parts if each not in ("__dict__", "_modules", "__self__"))


def _fake(tensor: torch.Tensor) -> torch.Tensor:
    fake = Layout.of(tensor).empty().requires_grad_(tensor.requires_grad)
    # Autocast caches the casts of leaves only, so a fake must be a leaf only if its tensor is.
    return fake if tensor.is_leaf else fake.clone(memory_format=torch.preserve_format)


def trace_region(
    region: Region,
    inputs: Sequence[torch.Tensor],
    wanted: Collection[int],
    choose_tangents: Callable[[Sequence[torch.Tensor]], Tangents] | None,
    *,
    exact: bool = True,
    channels_last: bool = False,
) -> Trace:
    """Trace forward, then backward to the `wanted` inputs.

    Backward starts from the marked loss, or else from the outputs that `choose_tangents` picks.
    """
    for tensor in inputs:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise NotOneGraphError(f"it takes a {type(tensor).__name__}, not a dense tensor")
    try:
        with (
            compiler.compile_lock,  # a dispatch mode saves and restores flags that threads share
            private.FakeTensorMode(allow_non_fake_inputs=True),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
            under_autocast(()),
        ):
            fakes = [_fake(tensor) for tensor in inputs]
            trace = _record(region, fakes, wanted, choose_tangents, exact, channels_last)
        narrow_masks(trace)
        fuse_losses(trace)
        own_gradients(trace)
        settle_statistics(trace)
        check_written_inputs(trace, inputs)
        offer_overwrites(trace)
    except NotOneGraphError:
        raise
    except UnsupportedError as error:
        raise NotOneGraphError(str(error)) from error
    except RuntimeError as error:
        reason = f"{type(error).__name__}: {error}"
        raise NotOneGraphError(f"it cannot be traced without its data ({reason})") from error
    return trace


def _record(
    region: Region,
    fakes: list[torch.Tensor],
    wanted: Collection[int],
    choose_tangents: Callable[[Sequence[torch.Tensor]], Tangents] | None,
    exact: bool,
    channels_last: bool,
) -> Trace:
    recorder = Recorder()
    inputs = [recorder.add(fake) for fake in fakes]
    interpreter = _Interpreter(region.module, recorder, region.is_strict, exact, channels_last)
    with under_autocast(region.autocast), recorder:
        outputs = region.run(interpreter.run, fakes)
    forward, recorder.nodes = recorder.nodes, []

    seeds: list[torch.Tensor] | None = None
    tangents: dict[int, Value] = {}
    if choose_tangents is None:
        roots = [interpreter.loss] if interpreter.loss is not None else []
        if not roots or not roots[0].requires_grad:
            raise ValueError("the loss does not depend on any parameter that needs a gradient")
    else:
        layouts = choose_tangents(outputs)
        roots = [outputs[position] for position in layouts]
        seeds = [layout.empty() for layout in layouts.values()]
        tangents = dict(zip(layouts, map(recorder.add, seeds), strict=True))

    recorder.phase = Phase.BACKWARD
    found: Sequence[torch.Tensor | None] = [None] * len(wanted)
    if roots and wanted:
        with recorder:
            targets = [fakes[position] for position in wanted]
            found = torch.autograd.grad(roots, targets, seeds, allow_unused=True)
    gradients = {
        position: recorder.value_of(gradient)
        for position, gradient in zip(wanted, found, strict=True)
        if gradient is not None
    }
    return Trace(
        inputs=inputs,
        constants=recorder.constants,
        forward=forward,
        backward=recorder.nodes,
        outputs=[recorder.value_of(output) for output in outputs],
        differentiable=[output.requires_grad for output in outputs],
        tangents=tangents,
        gradients=gradients,
        could_split_loss=exact and bool(interpreter.heads),
        is_strict=region.is_strict,
    )
