"""Hands a trace to the core, and turns the plan that comes back into code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from remate import _core
from remate._batches import batch_size_of
from remate._planner import Planner
from remate._probing import Probe
from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._compat.distributed import is_first_rank
from remate.torch._measure.probe import Prober
from remate.torch._memory import devices
from remate.torch._memory.exhaustion import explained
from remate.torch._trace.codegen import Runner, write_runner
from remate.torch._trace.fusion import Fuser
from remate.torch._trace.nodes import Node, Trace, Value

BASELINE = "eager PyTorch"
AMPLE_BYTES = 2**58


def distinct_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Sums the tensors' bytes. A shared storage counts once, and a slice only for its own part."""
    parts: dict[int, dict[tuple[object, ...], int]] = {}
    whole = {}
    for tensor in (part for each in tensors for part in _ops.dense_parts(each) or [each]):
        storage = private.storage_id(tensor)
        whole[storage] = tensor.untyped_storage().nbytes()
        parts.setdefault(storage, {})[tensor.storage_offset(), tensor.shape] = tensor.nbytes
    return sum(min(whole[storage], sum(sizes.values())) for storage, sizes in parts.items())


@dataclass
class Outline:
    """A trace arranged into a whole step."""

    name: str
    trace: Trace
    nodes: list[Node]
    inputs: Sequence[torch.Tensor]
    held: Sequence[torch.Tensor]
    """Tensors that exist throughout, whether or not the step uses them."""
    results: list[Value] = field(default_factory=list)
    kept: list[Value] = field(default_factory=list)
    set_aside: dict[str, int] = field(default_factory=dict)
    """Further resident bytes that have no tensor in the trace, by name."""

    @property
    def device(self) -> torch.device:
        return devices.training_device(self.inputs)


def _record(node: Node, number: int, ids: dict[Value, int], after: list[int]) -> _core.NodeRecord:
    probe = node.probe or Probe()
    return _core.NodeRecord(
        name=f"{node.layer}/{node.kind}_{number}".lstrip("/"),
        kind=node.kind,
        layer=node.layer,
        phase=node.phase,
        inputs=[ids[value] for value in node.inputs],
        outputs=[
            _core.ValueRecord(
                value.layout.shape, value.bytes, ids[value.view_of] if value.view_of else None
            )
            for value in node.outputs
        ],
        writes=[ids[value] for value in node.writes],
        after=after,
        effect=node.effect,
        seconds=probe.seconds,
        workspace=probe.workspace + sum(value.bytes for value in node.statistics),
        reusable=[ids[value] for value in node.reusable],
    )


def build(outline: Outline, names: dict[int, str]) -> _core.Capture:
    """Builds the core's graph of an outline. `names` maps the `id` of a tensor to its name."""
    builder = _core.GraphBuilder(devices.rounding(outline.device))
    ids = {}
    uncounted = distinct_bytes([*outline.inputs, *outline.trace.constants.values(), *outline.held])
    residents = [*zip(outline.trace.inputs, outline.inputs, strict=True)]
    for value, tensor in [*residents, *outline.trace.constants.items()]:
        size = min(uncounted, distinct_bytes([tensor]))
        uncounted -= size
        record = _core.ValueRecord(value.layout.shape, size)
        ids[value] = builder.add_resident(names.get(id(tensor), "input"), record)
    for name, size in {"unused weights": uncounted, **outline.set_aside}.items():
        if size:
            builder.add_resident(name, _core.ValueRecord((), size))

    last_to_advance: dict[Value, int] = {}
    for number, node in enumerate(outline.nodes):
        after = [last_to_advance[value] for value in node.statistics if value in last_to_advance]
        last_to_advance.update(dict.fromkeys(node.statistics, number))
        outputs = builder.add_node(_record(node, number, ids, after))
        ids.update(zip(node.outputs, outputs, strict=True))
    results, kept = ([ids[value] for value in each] for each in (outline.results, outline.kept))
    return builder.build(outline.name, results, kept)


def tensor_names(model: torch.nn.Module) -> dict[int, str]:
    return {
        id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }


@dataclass(frozen=True)
class Planned:
    graph: _core.Graph
    plan: _core.Plan
    runner: Runner
    constants: list[torch.Tensor]
    """The trace's constant tensors, which the runner takes after the region's inputs."""


class OutlinePlanner:
    """Plans one model's steps, and holds what they share: the budget, the probes and the fuser."""

    def __init__(self, planner: Planner, fuser: Fuser | None = None) -> None:
        self._planner, self._fuser = planner, fuser
        self._highest_peak = 0
        self.prober = Prober()

    @property
    def uses_inductor(self) -> bool:
        return self._fuser is not None

    def use_inductor(self) -> None:
        self._fuser = Fuser()

    def estimate(self, graph: _core.Graph, device: torch.device) -> _core.Plan:
        """Returns a plan for display only. It has no effect on the budget of later plans."""
        return self._planner.estimate(graph, lambda: devices.free_bytes(device))

    def say_once(self, text: str) -> None:
        self._planner.say_once(text)

    def begin_step(self, device: torch.device, latest: _core.Plan | None) -> None:
        if device.type == "cpu":
            _core.begin_heap_watch(latest)
        elif devices.stop_cudnn_trials(device):
            self.say_once("cudnn.benchmark is now off, since its trials take all the free memory.")

    def known_budget(self, device: torch.device, own_bytes: int) -> int:
        """Returns the budget in bytes, or 0 if it takes a plan to tell, as for "min" or "50%"."""
        return self._planner.known_budget(lambda: devices.free_bytes(device) + own_bytes)

    def set_plain_peak(self, size: int) -> None:
        """Sets the peak that a budget like "50%" refers to, when tiles or moves hide it."""
        self._planner.set_plain_peak(size)

    def smallest(self, graph: _core.Graph) -> _core.Plan:
        return self._planner.smallest(graph)

    def plan_apart(self, graph: _core.Graph, budget: int) -> _core.Plan:
        return self._planner.plan_apart(graph, budget)

    def note_eager(self, note: str) -> None:
        self.say_once(note + " Inductor is not used." * self.uses_inductor)

    def note_checkpoints(self) -> None:
        self.say_once("the model's own gradient checkpointing is on, and the plan replaces it.")

    def show(self, plan: _core.Plan) -> _core.Plan:
        return self._planner.show(plan)

    def find_plan(
        self,
        graph: _core.Graph,
        device: torch.device,
        own_bytes: int,
        *,
        batch_size: int | None = None,
        orders: list[list[int]] | None = None,
        revision: _core.Revision | None = None,
    ) -> _core.Plan:
        """Plans a graph, `own_bytes` of which exist already. `orders` limits the choice."""

        def usable_bytes() -> int:
            _core.trim_heap()  # so that memory freed after probing counts as free
            return devices.free_bytes(device) + own_bytes

        if orders is None:
            plan = self._planner.find(graph, usable_bytes, batch_size, revision=revision)
        else:
            is_revision = revision is not None and revision.is_of_same_step
            plan = self._planner.choose(graph, usable_bytes, orders, is_revision=is_revision)
        self.begin_step(device, plan)
        if device.type == "cpu" and plan.peak_bytes > self._highest_peak:
            self._highest_peak = plan.peak_bytes
            _core.trim_heap()
            _core.fit_heap_to(plan.peak_bytes - own_bytes)
        return plan

    def plan(self, outline: Outline, model: torch.nn.Module, owned_bytes: int) -> Planned:
        """`owned_bytes` are the step's tensors that exist already, besides the model and batch."""
        device = outline.device
        outline.set_aside["bookkeeping"] = devices.overhead_bytes(device)
        names = tensor_names(model)
        capture = build(outline, names)
        graph = capture.graph
        ours = owned_bytes + distinct_bytes([*outline.inputs, *outline.held])
        batch_size = batch_size_of(each.shape for each in outline.inputs if id(each) not in names)
        plan = self.show(self.find_plan(graph, device, ours, batch_size=batch_size))
        constants = list(outline.trace.constants.values())
        program = capture.lower(plan)
        residents = dict(zip(outline.trace.inputs, outline.inputs, strict=True))
        residents |= outline.trace.constants
        steps = (
            self._fuser.fuse(program, outline.nodes, residents, plan.peak_bytes)
            if self._fuser
            else program.instructions
        )
        runner = write_runner(steps, program.results, outline.nodes, len(residents))
        return Planned(graph, plan, explained(runner, plan), constants)


def make_planner(
    budget: int | float | str,
    verbose: int,
    time_limit: float | None,
    seed: int,
    backend: str,
    costs: _core.Profile | None = None,
) -> OutlinePlanner:
    if backend not in ("eager", "inductor"):
        raise ValueError(f'backend must be "eager" or "inductor", not {backend!r}')
    planner = Planner(
        budget,
        BASELINE,
        verbose=verbose,
        time_limit=time_limit,
        seed=seed,
        costs=costs,
        may_print=is_first_rank,
    )
    return OutlinePlanner(planner, Fuser() if backend == "inductor" else None)


def quiet_planner(budget: int | float | str) -> OutlinePlanner:
    return make_planner(budget, 0, None, 0, "eager")
