from collections.abc import Callable, Mapping, Sequence
import enum
import os
from typing import Any


def version() -> str: ...

class Graph:
    """A training step as ops over tensors."""

    @staticmethod
    def load(path: str | os.PathLike) -> Graph:
        """Read a graph file, gzipped or not."""

    def save(self, path: str | os.PathLike) -> None:
        """Write a graph file. A name that ends in .gz is gzipped."""

    def save_dot(self, path: str | os.PathLike) -> None:
        """Write the graph for Graphviz."""

    @property
    def name(self) -> str: ...

    @property
    def op_count(self) -> int: ...

    @property
    def resident_bytes(self) -> int:
        """Held throughout: weights, optimizer state and the batch."""

    @property
    def plain_peak_bytes(self) -> int:
        """The peak when each op runs once, in order."""

    def __getstate__(self) -> str: ...

    def __setstate__(self, arg: str, /) -> None: ...

    def __repr__(self) -> str: ...

class Plan:
    """The order in which to run a graph's ops, with repeats."""

    @staticmethod
    def load(path: str | os.PathLike, graph: Graph | None = None) -> Plan:
        """
        Read a plan file, gzipped or not. With its graph it is verified, and can be drawn.
        """

    def save(self, path: str | os.PathLike) -> None:
        """Write a plan file. A name that ends in .gz is gzipped."""

    @property
    def steps(self) -> list[int]:
        """Op indices; an op that is recomputed appears again."""

    @property
    def budget_bytes(self) -> int: ...

    @property
    def peak_bytes(self) -> int: ...

    @property
    def plain_peak_bytes(self) -> int: ...

    @property
    def resident_bytes(self) -> int: ...

    @property
    def cost(self) -> float: ...

    @property
    def overhead(self) -> float:
        """cost / plain cost - 1."""

    @property
    def overhead_bound(self) -> float:
        """No valid plan within the budget has a lower overhead."""

    @property
    def solver(self) -> str: ...

    @property
    def gap(self) -> float | None:
        """From 'milp': the share of the cost that a staged plan may yet save."""

    def __getstate__(self) -> tuple[str, Graph | None, list[int]]: ...

    def __setstate__(self, arg: tuple[str, Graph | None, Sequence[int]], /) -> None: ...

    def __repr__(self) -> str: ...

    def plot(self, path: str | os.PathLike, kind: str = 'memory', *, time_limit: float = 8.0) -> None:
        """
        Save the 'memory', 'schedule' or 'curve' picture as .svg or .png.

        The curve plans other budgets, for about `time_limit` seconds in all.
        """

    def report(self, path: str | os.PathLike, *, time_limit: float = 8.0) -> None:
        """
        Write one HTML page that shows the plan. `time_limit` is for its curve, as in `plot`.
        """

    def save_trace(self, path: str | os.PathLike) -> None:
        """Write a Chrome trace of the planned step, which Perfetto opens."""

def explain_exhaustion(plan: Plan) -> str: ...

def plan(graph: Graph, budget: int | float | str | None = None, *, solver: str = 'auto', time_limit: float | None = None, seed: int = 0, threads: int = 0, prove: bool = False, candidates: str | None = None, segment_bytes: int | None = None, snapshots: int | None = None, keep: Sequence[str] | None = None, threshold: float | None = None, random_rounding: bool = False) -> Plan:
    """
    Plan a graph within a budget: bytes, '8GiB', '50%' or 'min'.

    A classic rule such as 'chen-sqrt' needs no budget. docs/solvers.md has each solver's
    options. Raises BudgetError if no plan is found.
    """

def plan_table(plan: Plan, baseline: str) -> str: ...

class ProfileRow:
    """An op, a layer or a phase, over one step."""

    @property
    def name(self) -> str: ...

    @property
    def runs(self) -> int: ...

    @property
    def seconds(self) -> float:
        """The mean over the timed steps."""

    @property
    def deviation(self) -> float:
        """Their standard deviation, in seconds."""

    @property
    def phase_seconds(self) -> dict[str, float]:
        """The mean split into forward, loss, backward, update and recomputed."""

    @property
    def output_bytes(self) -> int: ...

    @property
    def workspace_bytes(self) -> int:
        """The largest among its ops."""

    def __repr__(self) -> str: ...

class Profile:
    """A step's measured time and memory."""

    @property
    def seconds(self) -> float:
        """The mean of a step."""

    @property
    def deviation(self) -> float: ...

    @property
    def samples_per_second(self) -> float | None: ...

    @property
    def peak_bytes(self) -> int: ...

    @property
    def ops(self) -> list[ProfileRow]: ...

    @property
    def layers(self) -> list[ProfileRow]: ...

    @property
    def phases(self) -> list[ProfileRow]: ...

    @property
    def plan(self) -> Plan | None:
        """
        The plan that the step followed. Its report has the measured times and memory.
        """

    @property
    def graph(self) -> Graph | None:
        """That plan's graph, with the measured times as its costs."""

    def top(self, count: int = 10, by: str = 'time', *, layers: bool = False, min_seconds: float = 0.0, min_bytes: int = 0) -> list[ProfileRow]:
        """
        The top ops or layers by 'time' or 'memory' that reach both thresholds.
        """

    def table(self, count: int = 5, *, min_seconds: float = 0.0, min_bytes: int = 0) -> str:
        """What printing shows, with lists of another length or with thresholds."""

    def save_trace(self, path: str | os.PathLike) -> None:
        """Write a Chrome trace of the mean step, which Perfetto opens."""

    def __repr__(self) -> str: ...

class OpRecord:
    def __init__(self, *, name: str, kind: str, layer: str, phase: str, seconds: Sequence[float], output_bytes: int, workspace: int, memory_bytes: int = 0) -> None: ...

def make_profile(name: str, records: Sequence[OpRecord], batch_size: int | None) -> Profile: ...

def profile_plan(plan: Plan, runs: Sequence[Sequence[float]], memory_bytes: Sequence[int], batch_size: int | None) -> Profile: ...

def with_measured_costs(graph: Graph, profile: Profile) -> Graph: ...

class BatchLimit:
    @property
    def batch(self) -> int: ...

    @property
    def plain_batch(self) -> int: ...

    @property
    def overhead(self) -> float: ...

def resize_probed(probed: Graph, before: Graph, after: Graph, factor: float) -> Graph: ...

def largest_batch(graphs: Mapping[int, Graph], set_aside: int, budget_bytes: int, max_overhead: float | None, time_limit: float | None, seed: int) -> BatchLimit: ...

class Phase(enum.Enum):
    FORWARD = 1

    BACKWARD = 2

    UPDATE = 3

class Effect(enum.Enum):
    NONE = 0

    RANDOM = 1

    FIRST = 2

    ORDERED = 3

    OUTSIDE = 4

class ValueRecord:
    def __init__(self, shape: Sequence[int], bytes: int, view_of: int | None = None) -> None: ...

class NodeRecord:
    def __init__(self, *, name: str, kind: str, layer: str, phase: Phase, inputs: Sequence[int], outputs: Sequence[ValueRecord], writes: Sequence[int], after: Sequence[int], effect: Effect, seconds: float | None, workspace: int, reusable: Sequence[int], is_block: bool = False) -> None: ...

class InstructionKind(enum.Enum):
    RUN = 0

    COPY = 1

    SAVE_RANDOM = 2

    RESTORE_RANDOM = 3

    FREE = 4

    CUT = 5

class Instruction:
    @property
    def kind(self) -> InstructionKind: ...

    @property
    def node(self) -> int: ...

    @property
    def inputs(self) -> list[int]: ...

    @property
    def outputs(self) -> list[int]: ...

    @property
    def repeat(self) -> bool: ...

    @property
    def spent(self) -> int | None: ...

    @property
    def step(self) -> int: ...

class Program:
    @property
    def instructions(self) -> list[Instruction]: ...

    @property
    def results(self) -> list[int]: ...

    @property
    def held_bytes(self) -> list[int]: ...

class Capture:
    @property
    def graph(self) -> Graph: ...

    def lower(self, plan: Plan) -> Program: ...

class Rounding(enum.Enum):
    NONE = 0

    CUDA = 1

def block_bytes(bytes: int, rounding: Rounding) -> int: ...

class GraphBuilder:
    def __init__(self, rounding: Rounding = Rounding.NONE) -> None: ...

    def add_resident(self, name: str, value: ValueRecord) -> int: ...

    def add_node(self, record: NodeRecord) -> list[int]: ...

    def build(self, name: str, results: Sequence[int], kept: Sequence[int]) -> Capture: ...

def verify(graph: Graph, plan: Plan) -> Plan: ...

def follow(graph: Graph, plan: Plan) -> Plan:
    """The plan's steps and budget, on a graph of other sizes."""

def memory_by_step(plan: Plan) -> list[int]: ...

def aten_fillers() -> dict[str, int | None]: ...

class AtenRule:
    @property
    def hides_statistics(self) -> bool: ...

    @property
    def decides(self) -> bool: ...

    @property
    def has_own_random_state(self) -> bool: ...

    @property
    def hides_view(self) -> bool: ...

    @property
    def has_erratic_workspace(self) -> bool: ...

    @property
    def picks(self) -> bool: ...

    @property
    def only_allocates(self) -> bool: ...

def is_pure_library(name: str) -> bool: ...

def aten_rule(kind: str) -> AtenRule: ...

class StepPlanner:
    def __init__(self, budget: object | None) -> None: ...

    def plan(self, graph: Graph, usable_bytes: Callable[[], int], time_limit: float | None, seed: int, batch_size: int | None = None, is_revision: bool = False) -> Plan: ...

    def choose(self, graph: Graph, usable_bytes: Callable[[], int], orders: Sequence[Sequence[int]], is_revision: bool = False) -> Plan: ...

    def known_bytes(self, usable_bytes: Callable[[], int]) -> int: ...

    @property
    def searches(self) -> int: ...

def read_cache(key: str) -> str | None: ...

def write_cache(key: str, value: str) -> None: ...

class Usage:
    @property
    def peak_bytes(self) -> int: ...

    @property
    def kept_bytes(self) -> int: ...

    @property
    def levels(self) -> list[int]: ...

def replay_allocations(events: Sequence[tuple[int, int]]) -> Usage: ...

def automatic_budget(usable_bytes: int) -> int: ...

def free_host_bytes() -> int: ...

def begin_heap_watch(plan: Plan | None) -> None: ...

def watch_heap(allocated: int) -> None: ...

def trim_heap() -> None: ...

def fit_heap_to(step_bytes: int) -> None: ...

def parse_size(size: object) -> int: ...

def format_bytes(bytes: int) -> str: ...

def connect_torch(native: object) -> None: ...

class Census:
    def __init__(self, model: object) -> None: ...

    @property
    def structure(self) -> int: ...

    @property
    def modes(self) -> int: ...

    @property
    def gradients(self) -> int: ...

    @property
    def gradient_bytes(self) -> int: ...

class Experience:
    def __init__(self) -> None: ...

    @property
    def batch_bytes(self) -> int:
        """Of the latest step's inputs, those that are still there."""

    def add_costs(self, arg: Sequence[tuple[int, float, int, int]], /) -> None: ...

class Tape:
    def __init__(self, experience: Experience, rounding: Rounding) -> None: ...

    @property
    def step(self) -> int: ...

    @property
    def first_node(self) -> int: ...

    @property
    def made_bytes(self) -> int: ...

    @property
    def seconds(self) -> float: ...

    @property
    def has_saved(self) -> bool: ...

    @property
    def is_resting(self) -> bool: ...

    @is_resting.setter
    def is_resting(self, arg: bool, /) -> None: ...

    @property
    def is_abandoned(self) -> bool: ...

    @property
    def is_recording(self) -> bool: ...

    @property
    def has_gap(self) -> bool: ...

    @property
    def has_strayed(self) -> bool: ...

    def count_residents(self, arg0: Census, arg1: object, arg2: bool, /) -> None: ...

    def open_step(self, batch: object, key: int, budget_bytes: int, resident_bytes: int, gradient_bytes: int, must_record: bool, accumulates: bool) -> bool: ...

    def start_recording(self) -> None: ...

    def forget_past(self) -> None: ...

    def knows(self, arg: object, /) -> bool: ...

    @property
    def level(self) -> int: ...

    def leave(self, arg: object, /) -> None: ...

    def counted_bytes(self, arg: object, /) -> int: ...

    def note_gradients(self, arg: int, /) -> None: ...

    def note_peak(self, arg: int, /) -> None: ...

    def has_made(self, arg: object, /) -> bool: ...

    def has_learning_weight(self, arg: object, /) -> bool: ...

    def meet(self, arg0: object, arg1: Pass, /) -> None: ...

    def watch(self, arg: object, /) -> None: ...

    def end_call(self, arg0: Pass, arg1: bool, /) -> None: ...

    def expose(self, arg0: object, arg1: bool, /) -> None: ...

    def note_writes(self, arg: object, /) -> None: ...

    def note_event(self, arg: int, /) -> None: ...

    def cross_border(self) -> None: ...

    def stop(self) -> None: ...

    def close(self, arg: int, /) -> None: ...

    def count_earlier_steps(self) -> int: ...

    def holdings(self) -> Holdings: ...

    def make_room(self, arg: int, /) -> None: ...

    def resume(self) -> Plan | None: ...

    def plan_backward(self, source: StepGraph, forward: Forward, planner: Callable[[Graph, Sequence[Sequence[int]] | None, bool, int | None], Plan], lesson: Lesson) -> Plan: ...

    def costs(self) -> list[tuple[int, float, int, int]]: ...

    def begin_backward(self) -> None: ...

    def hooked_stages(self) -> dict[int, int]: ...

    def reach(self, arg0: int, arg1: object, /) -> None: ...

    def end_backward(self) -> None: ...

class Saved:
    @property
    def tape(self) -> object: ...

    @property
    def node(self) -> int: ...

    @property
    def cell(self) -> int: ...

    @property
    def missing_bytes(self) -> int: ...

    @property
    def layout(self) -> Any: ...

    def drop_stand_in(self) -> None: ...

def graph_of(plan: Plan) -> Graph: ...

def lend_stand_ins(saved: Sequence[Saved], real: Sequence[Saved]) -> None: ...

class FunctionUse:
    @property
    def peak_bytes(self) -> int: ...

    @property
    def made_bytes(self) -> int: ...

class Pass:
    def __init__(self, tape: Tape, gradient_bytes: int) -> None: ...

    @property
    def is_finished(self) -> bool: ...

    @is_finished.setter
    def is_finished(self, arg: bool, /) -> None: ...

    @property
    def step(self) -> int: ...

    @property
    def peak_bytes(self) -> int: ...

    def functions(self) -> dict[int, FunctionUse]: ...

    def layers(self) -> dict[int, str]: ...

    def has_node(self, arg: int, /) -> bool: ...

    def saved(self) -> list[Saved]: ...

    def drop_copies(self) -> None: ...

    def restore_buffers(self) -> None: ...

class Backward:
    def __init__(self) -> None: ...

    @property
    def gradient_bytes(self) -> list[int]: ...

    @gradient_bytes.setter
    def gradient_bytes(self, arg: Sequence[int], /) -> None: ...

    @property
    def tangents(self) -> list[int]: ...

    @tangents.setter
    def tangents(self, arg: Sequence[int], /) -> None: ...

    @property
    def lasting(self) -> list[int]: ...

    @lasting.setter
    def lasting(self, arg: Sequence[int], /) -> None: ...

    @property
    def keeps_graph(self) -> bool: ...

    @keeps_graph.setter
    def keeps_graph(self, arg: bool, /) -> None: ...

    @property
    def has_wild_guess(self) -> bool: ...

    @has_wild_guess.setter
    def has_wild_guess(self, arg: bool, /) -> None: ...

    def add_stage(self, name: str, layer: str, node: int, saved: Sequence[Saved], gradients: Sequence[int], made: Sequence[int], seconds: float, workspace: int, guess: int, unpacks_first: bool, may_write: bool) -> None: ...

class Frame:
    def __init__(self, name: str, residents: Sequence[tuple[str, int]], step_workspace: int, step_seconds: float, tick: float) -> None: ...

class Lesson:
    def __init__(self, surroundings: int, is_reusable: bool, tick: float) -> None: ...

class Forward:
    def __init__(self, tape: Tape, first: Pass, gradient_bytes: int) -> None: ...

    @property
    def workspace(self) -> int: ...

class StepGraph:
    def __init__(self, tape: Tape, backward: Backward, frame: Frame, forward: Forward) -> None: ...

    def sketch(self, arg: Forward, /) -> Graph: ...

def enlarged(graph: Graph, state_bytes: int, workspaces: Mapping[int, int]) -> Graph: ...

class Holdings:
    @property
    def outside(self) -> int: ...

    @property
    def batch(self) -> int: ...

    @property
    def outputs(self) -> int: ...

    @property
    def pinned(self) -> int: ...

    @property
    def kept(self) -> int: ...

class Layers:
    def __init__(self) -> None: ...

    def add(self, module: object, name: str, needs_python: bool) -> None: ...

class Recorder:
    def __init__(self, tape: object, owner: object, layers: Layers, layer: str, device: object) -> None: ...

    @property
    def tape(self) -> Any: ...

    @property
    def owner(self) -> Any: ...

    @property
    def frame(self) -> Any: ...

    @frame.setter
    def frame(self, arg: object | None, /) -> None: ...

    @property
    def on_stray(self) -> object: ...

    @on_stray.setter
    def on_stray(self, arg: object | None, /) -> None: ...

    def run(self, op: object, args: object, kwargs: object) -> object: ...

    def count(self, op: object, args: object, kwargs: object) -> object: ...

    def tally(self, op: object, args: object, kwargs: object) -> object: ...

    def allow(self, peak_bytes: int) -> None: ...

    def take_results(self, tensors: object) -> None: ...

    def enter(self, module: object, is_outermost: bool) -> bool: ...

    def leave(self, module: object) -> bool: ...

def pack(arg: object, /) -> object: ...

def pack_without_version(arg: object, /) -> object: ...

def unpack(arg: object, /) -> object: ...

def dispatch_method() -> object: ...

def is_recording_plainly() -> bool: ...
