"""Checkmate's own calls, written as its users write them."""

import functools
import importlib
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import remate
from keras_checks import Trainee, grappler_off, size_of, was_recomputed
from keras_models import floats, integers, perceptron
from remate import checkmate
from remate.tensorflow import measure

pytestmark = pytest.mark.kernels
X, Y = tf.constant(floats(4096, 16)), tf.constant(integers(4096))


def trace(model, batch):
    @tf.function
    def gradients(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
        return loss, tape.gradient(loss, model.trainable_variables)

    specs = tf.TensorSpec((batch, 16)), tf.TensorSpec((batch,), tf.int32)
    return gradients.get_concrete_function(*specs)


@functools.cache
def traced_tower():
    layers = [keras.layers.Dense(64, "tanh", use_bias=False) for _ in range(9)]
    model = keras.Sequential([keras.Input((16,)), *layers])
    concrete = trace(model, None)
    return model, concrete, checkmate.dfgraph_from_tf_function(concrete, batch_size=4096)


def assert_same(results, concrete, *batch):
    with grappler_off():
        expected = concrete(*batch)
    for ours, plain in zip(tf.nest.flatten(results), tf.nest.flatten(expected), strict=True):
        assert np.array_equal(ours, plain)


SOLVERS = {
    "sqrtn": lambda g: checkmate.solve_chen_sqrtn(g, True),
    "greedy": lambda g: checkmate.solve_chen_greedy(g, 2.5e6, False),
    "griewank": lambda g: checkmate.solve_griewank(g, 3),
    "last_node": checkmate.solve_checkpoint_last_node,
    "ilp": lambda g: checkmate.solve_ilp_gurobi(g, 9e6, approx=False, eps_noise=0, time_limit=2),
    "lp": lambda g: checkmate.solve_approx_lp_deterministic_05_threshold(g, 9e6),
    "cvxpy": lambda g: checkmate.solve_checkmate_cvxpy(g, 9e6, (0.3, 0.5), verbose=False),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_another_trace_follows_the_schedule(name):
    model, concrete, g = traced_tower()
    result = SOLVERS[name](g)
    assert result.feasible
    edited = checkmate.edit_graph(trace(model, None), g.op_dict, result.schedule)
    results = []
    added = measure(lambda: results.append(edited(X, Y))).added_bytes
    assert edited.plan.steps == [evaluation.id for evaluation in result.schedule]
    assert was_recomputed(edited.plan)
    plain_peak = checkmate.solve_checkpoint_all(g).schedule_aux_data.peak_ram
    assert (
        added + size_of([model.variables, X, Y]) <= result.schedule_aux_data.peak_ram < plain_peak
    )
    assert_same(results[0], concrete, X, Y)


def test_another_batch_size_is_solved_again():
    _, concrete, g = traced_tower()
    edited = checkmate.edit_graph(concrete, g.op_dict, SOLVERS["sqrtn"](g).schedule)
    assert_same(edited(X[:100], Y[:100]), concrete, X[:100], Y[:100])
    assert edited.plan.solver == "chen-sqrt"
    assert was_recomputed(edited.plan)


def test_faults_are_named(tmp_path):
    _, concrete, g = traced_tower()
    refused = checkmate.solve_ilp_gurobi(g, 2000)
    assert (refused.feasible, refused.schedule) == (False, None)
    with pytest.raises(ValueError, match="feasible"):
        checkmate.edit_graph(concrete, g.op_dict, refused.schedule)
    with pytest.raises(ValueError, match="infeasible"):
        checkmate.plot_schedule(refused, save_file=tmp_path / "none.png")
    schedule = checkmate.solve_checkpoint_all(g).schedule
    with pytest.raises(ValueError, match="not the function"):
        checkmate.edit_graph(trace(perceptron()[0], 8), g.op_dict, schedule)
    with pytest.raises(ValueError, match="try ResNet50"):
        checkmate.get_keras_model("Resnet50")
    with pytest.raises(ValueError, match="p2xlarge"):
        checkmate.platform_memory("p2.xlarge")


def test_checkmates_import_paths_and_graph_fields():
    for module, name in [
        ("tf2", "compile"),
        ("tf2", "get_keras_model"),
        ("tf2.wrapper", "compile_tf2"),
        ("tf2.extraction", "dfgraph_from_tf_function"),
        ("tf2.execution", "edit_graph"),
        ("tf2.util.load_keras_model", "get_keras_model"),
        ("core.dfgraph", "DFGraph"),
        ("core.schedule", "ScheduledResult"),
        ("core.solvers.strategy_chen", "solve_chen_sqrtn"),
        ("core.solvers.strategy_chen", "solve_chen_greedy"),
        ("core.solvers.strategy_checkpoint_all", "solve_checkpoint_all"),
        ("core.solvers.strategy_checkpoint_last", "solve_checkpoint_last_node"),
        ("core.solvers.strategy_griewank", "solve_griewank"),
        ("core.solvers.strategy_optimal_ilp", "solve_ilp_gurobi"),
        ("core.solvers.gurobi_solver", "solve_ilp_gurobi"),
        ("core.solvers.strategy_approx_lp", "solve_approx_lp_deterministic_05_threshold"),
        ("core.solvers.cvxpy_solver", "solve_checkmate_cvxpy"),
    ]:
        found = getattr(importlib.import_module(f"remate.checkmate.{module}"), name)
        assert found is getattr(checkmate, "compile_tf2" if name == "compile" else name)
    g = traced_tower()[2]
    plain = checkmate.solve_checkpoint_all(g)
    assert [each.id for each in plain.schedule] == g.v
    assert sum(g.cost_cpu.values()) == pytest.approx(plain.schedule_aux_data.cpu)
    assert {g.cost_ram[op] for op in g.v if g.node_names[op].endswith("/Tanh")} == {4096 * 64 * 4}


@pytest.mark.parametrize("name", ["sqrtn", "lp"])
def test_a_batch_of_unknown_size_in_a_traced_session(name):
    v1 = tf.compat.v1
    x, y = X.numpy(), Y.numpy()
    with tf.Graph().as_default(), v1.Session() as session:
        layers = [keras.layers.Dense(64, "tanh", use_bias=False) for _ in range(16)]
        concrete = trace(keras.Sequential([keras.Input((16,)), *layers]), None)
        g = checkmate.dfgraph_from_tf_function(concrete, *([4096] if name == "lp" else []))
        edited = checkmate.edit_graph(concrete, g.op_dict, SOLVERS[name](g).schedule)
        batch = v1.placeholder(tf.float32, (None, 16)), v1.placeholder(tf.int32, (None,))
        ours, plain = edited(*batch), concrete(*batch)
        session.run(v1.global_variables_initializer())

        def run(fetches, x, y):
            metadata = v1.RunMetadata()
            options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE)
            results = session.run(fetches, dict(zip(batch, (x, y), strict=True)), options, metadata)
            return tf.nest.flatten(results), remate.tensorflow.peak_memory(metadata)["/cpu:0"]

        for size in (4096, 1000):
            (results, peak), (expected, plain_peak) = (
                run(each, x[:size], y[:size]) for each in (ours, plain)
            )
            assert all(np.allclose(*pair) for pair in zip(results, expected, strict=True))
            assert peak < 0.85 * plain_peak
        if name == "lp":
            with pytest.raises(tf.errors.InvalidArgumentError, match="up to 4096"):
                run(ours, np.tile(x, (2, 1)), np.tile(y, 2))


def test_plot_models_and_platforms(tmp_path):
    checkmate.plot_schedule(SOLVERS["sqrtn"](traced_tower()[2]), save_file=tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    test = checkmate.get_keras_model("test", (32, 32, 3), 10)
    assert test.count_params() == 28 * 64 + 2 * 65 * 128 + 129 * 10
    assert checkmate.get_keras_model("linear3", (32, 32, 3), 10).layers[3].name == "conv2"
    assert checkmate.get_keras_model("MobileNet", (32, 32, 3), 7).output_shape == (None, 7)
    assert checkmate.platform_memory("p2xlarge") == 12e9


@pytest.mark.parametrize(
    ("specs", "options"),
    [
        ((X, Y), {"verbose": 0}),
        (
            (tf.TensorSpec(X.shape), tf.TensorSpec(Y.shape, tf.int32)),
            {"scheduler": checkmate.solve_chen_sqrtn, "use_actuation_points": False},
        ),
    ],
)
def test_compile_tf2_plans_at_once_and_trains_alike(specs, options):
    trainee = Trainee(*perceptron())
    arguments = trainee.model, trainee.loss, trainee.optimizer
    step = checkmate.compile_tf2(*arguments, *specs, budget="9MiB", **options)
    plan = step.plan
    assert plan.solver == ("chen-sqrt" if "scheduler" in options else "auto")

    def loss_only(x, y):
        predictions, loss = step(x, y)
        assert predictions.shape == (4096, 10)
        return loss

    loss_only.plan = plan
    trainee.assert_promises(loss_only, trainee.train_plainly())
    assert step.plan is plan


def test_compile_tf2_holds_a_rule_to_the_budget():
    trainee = Trainee(*perceptron())
    arguments = trainee.model, trainee.loss, trainee.optimizer, X, Y
    with pytest.raises(remate.BudgetError, match="'keep-all' needs"):
        checkmate.compile_tf2(*arguments, checkmate.solve_checkpoint_all, "9MiB")


def test_the_tutorial_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    notebook = Path(__file__).parents[2] / "examples" / "checkmate_tutorial.ipynb"
    names = {}
    for cell in json.loads(notebook.read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
        if "parameters" in cell["metadata"].get("tags", []):
            names.update(BATCH=128, EPOCHS=2, IMAGES=256)
    assert was_recomputed(names["train_step"].plan)
    assert names["peak"] <= names["train_step"].plan.budget_bytes
    assert names["history"][-1] < names["history"][0]


def test_an_edited_function_can_be_traced_with_an_input_signature():
    _, concrete, g = traced_tower()
    edited = checkmate.edit_graph(concrete, g.op_dict, checkmate.solve_chen_sqrtn(g).schedule)
    wrapped = tf.function(edited, input_signature=concrete.structured_input_signature[0])
    with grappler_off():
        results = wrapped(X, Y)
    assert was_recomputed(edited.plan)
    assert_same(results, concrete, X, Y)
