"""What `compile_step`, `capture` and `measure` return, print and refuse."""

import importlib.util
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import remate
import remate.tensorflow
from keras_checks import CROSS_ENTROPY, Trainee, size_of
from keras_models import floats, integers, perceptron
from remate.tensorflow import capture, compile_step, measure
from remate.tensorflow._compat import profiler
from remate.tensorflow._measure.probe import Prober


@pytest.mark.kernels
def test_measure_sees_a_known_allocation():
    def allocate_in_turn():
        for _ in range(3):
            tf.fill([1_000_000], 1.0)

    assert 4_000_000 <= measure(allocate_in_turn).added_bytes < 4_001_000
    assert measure(lambda: None).added_bytes == 0


def test_measure_nests_and_survives_an_error():
    def outer():
        held = tf.fill([1_000_000], 1.0)
        inner.append(measure(lambda: tf.fill([500_000], 1.0)))
        return held

    with pytest.raises(ZeroDivisionError):
        measure(lambda: 1 / 0)
    inner = []
    assert measure(outer).added_bytes == pytest.approx(6_000_000, abs=1000)
    assert inner[0].added_bytes == pytest.approx(2_000_000, abs=1000)


def test_impossible_budget_changes_nothing_and_names_one_that_works():
    trainee = Trainee(*perceptron(layers.BatchNormalization(), layers.Dropout(0.5)))
    before = trainee.state()
    with pytest.raises(remate.BudgetError, match="resident") as caught:
        trainee.compile("1MiB")(trainee.x, trainee.y)
    assert trainee.state() == before
    peak, _ = trainee.peak_of(trainee.compile(caught.value.smallest_budget))
    assert peak <= caught.value.smallest_budget


def test_a_retry_after_a_refusal_trains_as_a_first_try_would():
    """The refused call has built the layers and the optimizer, and has probed the random ops."""

    def train(*, is_refused_first):
        keras.utils.clear_session()  # in Keras 3.8, a seed does not reset the global generator
        keras.utils.set_random_seed(0)
        noise = layers.Lambda(lambda x: x * tf.random.uniform(tf.shape(x)), lambda shape: shape)
        stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5), noise]
        model, optimizer = keras.Sequential(stack), keras.optimizers.Adam()
        batch = floats(16, 4), floats(16, 8)
        if is_refused_first:
            with pytest.raises(remate.BudgetError):
                compile_step(model, "mse", optimizer, 1000)(*batch)
        compile_step(model, "mse", optimizer, "1MiB", verbose=0)(*batch)
        state = [each.numpy().tobytes() for each in model.variables + optimizer.variables]
        return state, float(tf.random.uniform(())), float(keras.random.uniform(()))

    assert train(is_refused_first=True) == train(is_refused_first=False)


def test_batch_too_large_for_the_budget_is_refused():
    trainee = Trainee(*perceptron())
    step = trainee.compile("2MiB")
    step(trainee.x[:256], trainee.y[:256])
    before = trainee.state()
    with pytest.raises(remate.BudgetError):
        step(trainee.x, trainee.y)
    assert trainee.state() == before


@pytest.mark.kernels
def test_first_step_counts_the_optimizer_state_that_it_creates():
    model = keras.Sequential([keras.Input((512,)), *(layers.Dense(512) for _ in range(4))])
    x = tf.constant(floats(256, 512))
    step = compile_step(model, "mse", "adam", "min", verbose=0)
    added = measure(lambda: step(x, x)).added_bytes
    assert 2 * size_of(model.variables) < added
    assert size_of(model.variables) + 2 * size_of(x) + added <= step.plan.budget_bytes


def test_table_is_printed_once_and_verbose_0_is_silent(capfd):
    trainee = Trainee(*perceptron())
    step = trainee.compile("70%", verbose=1)
    assert step.plan is None
    for size in (4096, 4096, 100):
        step(trainee.x[:size], trainee.y[:size])
    table = capfd.readouterr().out
    for label in ("budget", "resident", "plain peak", "planned peak", "slowdown", "Grappler off"):
        assert table.count(label) == 1
    trainee.compile("70%", verbose=0)(trainee.x, trainee.y)
    assert tuple(capfd.readouterr()) == ("", "")


def test_roomy_budget_keeps_the_plain_order_and_the_global_settings():
    def settings():
        allocator_is_reporting = profiler._allocator_switches()[0]()
        options = tf.config.optimizer.get_experimental_options()
        return options, tf.config.optimizer.get_jit(), allocator_is_reporting

    before = settings()
    model, x, y = perceptron()
    step = compile_step(model, CROSS_ENTROPY, "sgd", "auto", verbose=0)
    expected = model(x)
    predictions, loss = step(x, y, predictions=True)
    assert step.plan.steps == list(range(step.graph.op_count))
    np.testing.assert_allclose(predictions, expected, atol=1e-6)
    assert float(loss) == pytest.approx(float(CROSS_ENTROPY(y, expected)))
    assert float(step(x, y, np.zeros(len(x), "float32"))) == 0
    assert settings() == before


def test_capture_runs_nothing_and_folds_views(tmp_path):
    model = keras.Sequential([keras.Input((8, 8)), layers.Flatten(), layers.Dense(10, name="top")])
    x, y = tf.TensorSpec((10**8, 8, 8)), tf.TensorSpec((10**8,), tf.int32)
    graphs = []
    assert measure(lambda: graphs.append(capture(model, CROSS_ENTROPY, x, y))).added_bytes < 10**5
    assert graphs[0].resident_bytes == pytest.approx(65 * 4 * 10**8, abs=10**5)
    graphs[0].save(tmp_path / "graph.json")
    saved = json.loads((tmp_path / "graph.json").read_text())
    products = [op for op in saved["ops"] if op["kind"] == "MatMul"]
    assert [op["phase"] for op in products] == ["forward", "backward"]
    assert "top" in products[0]["layer"]
    assert not {"Reshape", "ReadVariableOp", "Const"} & {op["kind"] for op in saved["ops"]}
    assert sorted(saved["tensors"][index]["bytes"] for index in saved["outputs"]) == [4, 40, 2560]


def test_bad_arguments_name_the_fault():
    model, x, y = perceptron()
    with pytest.raises(ValueError, match="50%"):
        compile_step(model, CROSS_ENTROPY, "sgd", 0.5)
    with pytest.raises(TypeError, match="Keras 3 model"):
        compile_step(tf.nn.relu, CROSS_ENTROPY, "sgd", "1GiB")
    step = compile_step(model, CROSS_ENTROPY, "sgd", "1GiB")
    with pytest.raises(TypeError, match="both x and y"):
        step(x)
    with pytest.raises(remate.UnsupportedError, match="GradientTape inside"), tf.GradientTape():
        step(x, y)


def test_demo_trains_through_a_keras_loader(monkeypatch, capsys, tmp_path):
    path = Path(__file__).parents[2] / "examples" / "keras_demo.py"
    spec = importlib.util.spec_from_file_location("keras_demo", path)
    demo = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(demo)
    images = integers(70, 28, 28, below=256).astype("uint8"), integers(70).astype("uint8")
    monkeypatch.setattr(keras.datasets.mnist, "load_data", lambda: (images, images))
    monkeypatch.chdir(tmp_path)
    try:
        assert (
            demo.main(["--dataset", "mnist", "--steps", "2", "--blocks", "1", "--budget=70%"]) == 0
        )
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
    assert "identical, bit for bit" in capsys.readouterr().out
    assert "measured peak" in Path("build/report.html").read_text()


def test_a_second_run_takes_its_probes_and_plan_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REMATE_CACHE_DIR", str(tmp_path))
    trainee = Trainee(*perceptron())
    first = trainee.compile("70%")
    first(trainee.x, trainee.y)
    entries = sorted(tmp_path.iterdir())
    monkeypatch.delattr(Prober, "_measure_distinct")
    second = trainee.compile("70%")
    trainee.assert_promises(second, trainee.train_plainly())
    assert (second.plan.steps, second.plan.cost) == (first.plan.steps, first.plan.cost)
    assert sorted(tmp_path.iterdir()) == entries
