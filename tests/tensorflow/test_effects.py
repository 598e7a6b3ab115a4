"""Ops that draw, write or call Python, whatever their definitions say."""

import collections
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import remate
from keras_checks import CROSS_ENTROPY, Trainee, grappler_off, was_recomputed
from keras_models import CLASSES, Noisy, floats, integers, tower
from remate.tensorflow import compile_step, function, gradients, limit_memory

NOISE = {}


def noise(x):
    return NOISE["generator"].normal(size=x.shape).astype("float32")


def reseed():
    NOISE["generator"] = np.random.default_rng(0)
    tf.random.set_seed(1)


def trainee_with(forward):
    x = features = keras.Input((16,))
    for _ in range(3):
        x = layers.Lambda(forward, output_shape=(64,))(tower(x, 2))
    model = keras.Model(features, layers.Dense(CLASSES)(x))
    return Trainee(model, floats(1024, 16), integers(1024), "sgd")


def repeated_kinds(step, folder):
    step.graph.save(folder / "graph.json")
    ops = json.loads((folder / "graph.json").read_text())["ops"]
    counts = collections.Counter(step.plan.steps)
    return {ops[op]["kind"] for op, count in counts.items() if count > 1}


def check(forward):
    trainee = trainee_with(forward)
    reseed()
    expected = trainee.train_plainly()
    reseed()
    step = trainee.compile("min", time_limit=1)
    trainee.assert_promises(step, expected)


def from_numpy(callback, x, **options):
    result = tf.numpy_function(callback, [tf.stop_gradient(x)], x.dtype, **options)
    return tf.ensure_shape(result, x.shape)


@pytest.mark.parametrize("stateful", [True, False])
def test_numpy_noise_is_drawn_once(stateful):
    check(lambda x: x * from_numpy(noise, x, stateful=stateful))


def test_a_callback_may_return_its_argument_and_write_only_to_a_copy():
    def double(array):
        return np.multiply(array, 2, out=array)

    trainee = trainee_with(lambda x: x * from_numpy(double, x))
    before = trainee.state()
    with pytest.raises(tf.errors.OpError, match=r"wrote to its argument 0.*copy\(\)"):
        trainee.compile("1GiB")(trainee.x, trainee.y)
    assert trainee.state() == before
    check(
        lambda x: x * from_numpy(lambda array: double(array.copy()), x) + from_numpy(np.asarray, x)
    )


def test_the_gradient_of_a_py_function_is_refused_with_remedies_that_work():
    def call(callback, *tensors):
        return tf.ensure_shape(tf.py_function(callback, tensors, tf.float32), tensors[0].shape)

    @tf.custom_gradient
    def sine(x):
        return call(tf.sin, x), lambda upstream: upstream * tf.cos(x)

    trainee = trainee_with(lambda x: call(tf.sin, x))
    with pytest.raises(remate.UnsupportedError, match=r"custom_gradient.*stop_gradient"):
        trainee.compile("min")(trainee.x, trainee.y)
    with pytest.warns(RuntimeWarning, match="could not measure.*py_function"):
        check(lambda x: sine(x) * tf.stop_gradient(call(noise, x)))


def test_a_custom_gradient_that_draws():
    @tf.custom_gradient
    def shake(x):
        mask = tf.random.uniform(x.shape)
        return x * mask, lambda upstream: upstream * mask * tf.random.uniform(x.shape)

    check(shake)


def test_ops_that_check_their_values_are_measured():
    def forward(x):
        fixed = tf.stop_gradient(x)
        counts = tf.random.poisson([], tf.abs(fixed))
        picked = tf.cast(tf.random.categorical(fixed, 1), tf.float32) / 64
        remainders = tf.cast(7 % (tf.cast(counts, tf.int32) + 1), tf.float32)
        covariance = tf.matmul(x, x, transpose_a=True) / 1024 + tf.eye(64)
        return (x * counts + picked + remainders) @ tf.linalg.inv(covariance)

    check(forward)


def test_a_seeded_op_is_refused_at_the_third_shape_with_a_remedy_that_works():
    def losses(sizes, *, uses_keras, budget=None):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), Noisy(uses_keras), layers.Dense(1)])
        model.compile("sgd", "mse")
        if budget:
            limit_memory(model, budget, verbose=0)
        with grappler_off():
            return [float(model.train_on_batch(floats(n, 4), floats(n, 1))) for n in sizes]

    for sizes, uses_keras in [((8, 6, 8, 6), False), ((8, 6, 5, 5), True)]:
        expected = losses(sizes, uses_keras=uses_keras)
        assert losses(sizes, uses_keras=uses_keras, budget="1MiB") == expected
    with pytest.raises(remate.UnsupportedError, match=r"RandomUniform.*SeedGenerator"):
        losses((8, 6, 5), uses_keras=False, budget="1MiB")


def pool(x):
    """It draws its regions anew on each run, and is not marked stateful."""
    return tf.nn.fractional_avg_pool(tf.reshape(x, (1, 64, 64, 16)), [1, 1.2, 1.2, 1])[0]


def read_twice(op, x):
    """The result is dear to keep, since nothing needs it between its two readers."""
    made = op(x)
    first = tf.reduce_sum(tf.sin(made))
    wide = tf.reduce_sum(tf.tile(x + first, (4, 1)))
    return first, tf.reduce_sum(tf.sin(made + 0 * wide))


def test_an_op_that_draws_without_being_stateful_runs_once():
    planned = function(lambda x: read_twice(pool, x), "min", verbose=0)
    first, second = planned(floats(1024, 64))
    assert float(first) == float(second)


def test_gradients_repeats_no_such_op_even_inside_a_call():
    with tf.Graph().as_default() as graph:
        x = y = tf.compat.v1.placeholder(tf.float32, (1024, 64))
        for each in (pool, tf.function(pool), pool, tf.function(pool)):
            y = tf.sin(tf.sin(y) * tf.reduce_mean(tf.sin(each(y))))
        gradients(y, x, checkpoints=[y])
    repeats = {op.type for op in graph.get_operations() if op.name.startswith("recomputed/")}
    assert "Sin" in repeats
    assert not repeats & {"FractionalAvgPool", "PartitionedCall"}


def test_a_custom_op_runs_once(monkeypatch, tmp_path):
    def repeated():
        planned = function(lambda x: read_twice(tf.math.erf, x), "min", verbose=0)
        planned(floats(1024, 64))
        return repeated_kinds(planned, tmp_path)

    assert "Erf" in repeated()
    monkeypatch.delattr(tf.raw_ops, "Erf")  # as for an op from tf.load_op_library
    assert "Erf" not in repeated()


def test_a_stateful_custom_op_is_not_passed_over_in_silence(monkeypatch):
    checked = tf.raw_ops.CheckNumerics
    monkeypatch.delattr(tf.raw_ops, "CheckNumerics")
    with pytest.warns(RuntimeWarning, match="could not measure.*custom op with a state"):
        function(lambda x: checked(tensor=x, message=""), "1GiB", verbose=0)(floats(64, 64))


def test_an_op_that_overwrites_its_input_is_refused_before_it_runs():
    x, row = tf.zeros((1024, 64)) + 0, tf.ones((1, 64))
    with pytest.raises(remate.UnsupportedError, match=r"InplaceAdd.*tensor_scatter_nd_add"):
        function(lambda x: tf.raw_ops.InplaceAdd(x=x, i=[0], v=row), "1GiB")(x)
    added = function(lambda x: tf.tensor_scatter_nd_add(x, [[0]], row), "1GiB", verbose=0)(x)
    assert (float(tf.reduce_sum(x)), float(tf.reduce_sum(added))) == (0, 64)


def test_layers_that_are_built_by_the_first_step():
    def train(make_step):
        keras.utils.set_random_seed(0)
        model = keras.Sequential()
        for _ in range(4):
            for layer in (layers.Dense(64), layers.Dropout(0.1), layers.BatchNormalization()):
                model.add(layer)
        model.compile("adam", CROSS_ENTROPY)
        step = make_step(model)
        for _ in range(2):
            step(floats(1024, 16), integers(1024))
        return step, [each.numpy().tobytes() for each in model.weights + model.optimizer.variables]

    with grappler_off():
        expected = train(lambda model: model.train_on_batch)[1]
    step, state = train(
        lambda model: compile_step(model, CROSS_ENTROPY, model.optimizer, "70%", verbose=0)
    )
    assert was_recomputed(step.plan)
    assert state == expected
