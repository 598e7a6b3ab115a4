"""Keeps a forward pass that Dynamo can trace, and its backward, within the budget."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from remate import _core
from remate.torch._compat import private
from remate.torch._memory import devices
from remate.torch._memory.loop import Company, Loop
from remate.torch._planning import build, tensor_names
from remate.torch._tape.tally import Tally
from remate.torch._trace import dynamo
from remate.torch._trace.autograd_bridge import Pass, Variant, run_forward
from remate.torch._trace.codegen import generator_of
from remate.torch._trace.loop_outline import (
    drop_previous_outputs,
    guess_tangents,
    outline_turn,
    written_inputs,
)
from remate.torch._trace.loss_watch import LossCost, LossWatch
from remate.torch._trace.region import Region
from remate.torch._trace.tracing import Tangents, trace_region


@dataclass
class _RegionPlans:
    tangents: Tangents | None = None
    """The layouts of the outputs' gradients in the latest backward."""
    order: list[int] | None = None
    """The gradients' order. The first plan fixes it, so any plan can serve a pass under way."""
    loss: LossCost | None = None
    watch: LossWatch | None = None
    variants: dict[tuple[Any, ...], Variant] = field(default_factory=dict)


class CompiledEngine:
    def __init__(self, loop: Loop, new_tally: Callable[[torch.device], Tally]) -> None:
        self._loop, self._new_tally = loop, new_tally
        self._unmeasured: tuple[_RegionPlans, Pass, torch.device] | None = None
        self._intercepted = dynamo.Intercepted(self._run)
        self._plans: weakref.WeakKeyDictionary[Region, _RegionPlans] = weakref.WeakKeyDictionary()
        self._passes = 0
        self._previous_outputs: list[weakref.ref[torch.UntypedStorage]] = []

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Raises NotOneGraphError before the function has had any effect."""
        before = self._passes
        outputs = self._intercepted(function, args, kwargs)
        self._watch_loss()
        if self._passes == before and any(
            tensor.grad_fn is not None for tensor in private.tensors_in(outputs)
        ):
            raise dynamo.never_ran()
        return outputs

    def _watch_loss(self) -> None:
        """Measures a new loss. Activations are freed to make room, so backward reruns forward."""
        unmeasured, self._unmeasured = self._unmeasured, None
        if unmeasured is not None:
            plans, owner, device = unmeasured
            owner.evict()
            plans.watch = LossWatch(self._new_tally(device))

    def _run(self, region: Region, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        self._passes += 1
        if not any(tensor.requires_grad for tensor in inputs):
            return region.run(region.module, inputs)  # there will be no backward to plan
        if region.has_checkpoints:
            self._loop.planner.note_checkpoints()
        plans = self._plans.setdefault(region, _RegionPlans())
        variant = self._variant(region, inputs, plans.tangents, self._loop.begin_pass(inputs))
        owner = Pass(variant, inputs, functools.partial(self._prepare_replay, region))
        self._loop.add_pass(owner)
        if not any(storage() is not None for storage in self._previous_outputs):
            self._loop.latest = variant.lean
        outputs = run_forward(owner, inputs)
        # A model whose outputs for the loss are all scalars has computed the loss itself.
        if plans.loss is None and any(layout.shape for layout in variant.tangents.values()):
            self._unmeasured = plans, owner, devices.training_device(inputs)
        arrays = (output for output in outputs if output.dim())
        self._previous_outputs = [weakref.ref(output.untyped_storage()) for output in arrays]
        return outputs

    def _prepare_replay(
        self, region: Region, owner: Pass, inputs: Sequence[torch.Tensor], tangents: Tangents
    ) -> Variant:
        plans = self._plans[region]
        plans.tangents, watch, plans.watch = tangents, plans.watch, None
        plans.loss = (watch and watch.stop()) or plans.loss
        return self._variant(region, inputs, tangents, self._loop.resume_pass(owner, inputs))

    def _variant(
        self,
        region: Region,
        inputs: Sequence[torch.Tensor],
        tangents: Tangents | None,
        company: Company,
    ) -> Variant:
        plans = self._plans[region]
        settings = self._loop.settings()

        def key(layouts: Tangents | None) -> tuple[Any, ...]:
            return layouts and tuple(layouts.items()), company, settings, plans.loss

        variant = plans.variants.get(key(tangents))
        if variant is None:
            variant = self._plan(region, inputs, tangents, company)
            plans.tangents, plans.order = variant.tangents, variant.order
            plans.variants[key(variant.tangents)] = variant
        self._loop.latest = variant.planned.plan, variant.planned.graph
        return variant

    def _plan(
        self,
        region: Region,
        inputs: Sequence[torch.Tensor],
        tangents: Tangents | None,
        company: Company,
    ) -> Variant:
        loop = self._loop
        wanted = [at for at, tensor in enumerate(inputs) if tensor.requires_grad]
        choose = guess_tangents if tangents is None else lambda _: tangents
        trace = trace_region(
            region, inputs, wanted, choose, channels_last=loop.planner.uses_inductor
        )
        loop.planner.prober.measure(trace, inputs)
        order = self._plans[region].order or list(dict.fromkeys([*trace.gradients, *wanted]))
        outline, owned_bytes = outline_turn(
            loop, trace, inputs, order, company, self._plans[region].loss
        )
        planned = loop.planner.plan(outline, loop.model, owned_bytes)

        lean = planned.plan, planned.graph
        if not company.is_replay:
            drop_previous_outputs(outline)
            graph = build(outline, tensor_names(loop.model)).graph
            plan = _core.follow(graph, planned.plan)
            lean = (plan, graph) if plan.peak_bytes < planned.plan.peak_bytes else lean

        written, advanced = written_inputs(trace)
        computing = [node for node in trace.forward + trace.backward if not node.is_view]
        read = {value.storage for node in computing for value in node.inputs}
        read.difference_update(trace.inputs[at] for at in advanced)
        draws = [generator_of(node) for node in trace.forward if node.draws]
        return Variant(
            planned=planned,
            lean=lean,
            tangents={at: value.layout for at, value in trace.tangents.items()},
            differentiable=trace.differentiable,
            delivered=frozenset(trace.gradients),
            order=order,
            written=written,
            advanced=advanced,
            generators=list(dict.fromkeys(draws)),
            read_later=[
                at for at, value in enumerate(trace.inputs + trace.outputs) if value.storage in read
            ],
        )
