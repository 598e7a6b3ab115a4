"""Each error's advice is followed, and then the call works. Other files have the rest."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import remate
from keras_checks import grappler_off, mirrored, state_of, twins
from keras_models import Noisy, floats
from remate.tensorflow import compile_step, function, gradients, limit_memory, profile

X = tf.constant(np.abs(floats(4, 4)) + 2)
TOTAL = tf.Variable(X)


def compiled_inside(x, follows):
    return tf.function(lambda x: TOTAL.assign(x) + 1, jit_compile=not follows)(x)


def counting(x, follows):
    numbers = tf.range(tf.cast(TOTAL[0, 0] > 0, tf.int32) + 2)
    return tf.ensure_shape(numbers, [3]) if follows else numbers


def routing(x, follows):
    gate = (x + TOTAL)[:, 0] > 0
    if follows:
        rows = tf.where(gate)
        return tf.scatter_nd(rows, tf.sin(tf.gather_nd(x, rows)), x.shape)
    return tf.dynamic_partition(x, tf.cast(gate, tf.int32), 2)[1]


def splitting(x, follows):
    n = tf.cast(TOTAL[0, 0] > 0, tf.int32) + 1
    return x[:n] if follows else tf.split(x, tf.stack([n, -1]))[0]


def tallying(x, follows):
    kinds = tf.cast((x + TOTAL)[:, 0] > 0, tf.int32)
    if follows:
        return tf.math.unsorted_segment_sum(tf.ones_like(kinds), kinds, 2)
    return tf.math.bincount(kinds)


def roots(x, follows):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.while_loop(
            lambda h: tf.reduce_max(h) > 1.5,
            lambda h: [tf.sqrt(h)],
            [x],
            maximum_iterations=5 if follows else None,
        )
    return tape.gradient(y, x)


def growing(x, follows):
    def body(i, h):
        longer = tf.concat([h, x], 0)
        return i + 1, longer[-12:] if follows else longer

    invariants = tf.TensorShape(()), tf.TensorShape([12 if follows else None, 4])
    return tf.while_loop(lambda i, h: i < 3, body, (0, tf.zeros((12, 4))), invariants)[1]


def filled(items, x):
    for i in tf.range(3):
        items = items.write(i, x)
    return items.stack()


def dynamic_array(x, follows):
    return filled(tf.TensorArray(tf.float32, 3, dynamic_size=not follows), x)


def array_sized_by_data(x, follows):
    size = 3 if follows else tf.cast(x[0, 0] > 0, tf.int32) + 2
    return filled(tf.TensorArray(tf.float32, size), x)


def unwritten_array(x, follows):
    items = tf.TensorArray(tf.float32, 3, element_shape=x.shape if follows else None)
    return items.read(0) + x


def two_ranks(x, follows):
    return tf.cond(x[0, 0] > 0, lambda: x + 1, lambda: x[:1] if follows else x[0])


ROWS = tf.data.Dataset.from_tensors(X).repeat()
OUTSIDE = iter(ROWS)


def iterating(x, follows):
    return x + next(OUTSIDE if follows else iter(ROWS))


def subtracting(x, follows):
    if follows:
        return tf.tensor_scatter_nd_sub(x, [[0]], x[1:2])
    return tf.raw_ops.InplaceSub(x=x, i=[0], v=x[1:2])


def updating(x, follows):
    if follows:
        return tf.tensor_scatter_nd_update(x, [[0]], x[1:2])
    return tf.raw_ops.InplaceUpdate(x=x, i=[0], v=x[1:2])


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (compiled_inside, "remove jit_compile=True"),
        (counting, "with tf.ensure_shape"),
        (routing, "with tf.where and tf.gather_nd"),
        (splitting, "slice instead"),
        (tallying, "with tf.math.unsorted_segment_sum"),
        (roots, "give maximum_iterations"),
        (growing, "give it a fixed shape"),
        (dynamic_array, "use dynamic_size=False"),
        (array_sized_by_data, "give it a fixed size"),
        (unwritten_array, "give an element_shape"),
        (two_ranks, "use one rank"),
        (iterating, "make that outside"),
        (subtracting, "use tf.tensor_scatter_nd_sub"),
        (updating, "use tf.tensor_scatter_nd_update"),
    ],
)
def test_a_function(body, advice):
    planned = function(body, "1MiB", verbose=0)
    with pytest.raises(remate.UnsupportedError, match=advice):
        planned(X, False)
    with grappler_off():
        assert np.array_equal(planned(X, True), tf.function(body)(X, True))


def small_model(*extra_layers):
    model = keras.Sequential([keras.Input((4,)), *extra_layers, layers.Dense(4)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize("option", ["jit_compile", "run_eagerly"])
def test_an_option_of_compile(option):
    model = small_model()
    limit = limit_memory(model, "1MiB", verbose=0)
    with pytest.raises(remate.UnsupportedError, match=f"{option}=False"):
        model.compile("sgd", "mse", **{option: True})
    model.compile("sgd", "mse", **{option: False})
    model.train_on_batch(X, X)
    assert limit.plan.budget_bytes == 2**20


def test_the_loss_of_a_step():
    model = small_model()
    step = compile_step(model, keras.losses.mean_squared_error, "sgd", "1MiB", verbose=0)
    first = step(X, X)
    with pytest.raises(TypeError, match=r"needs a keras\.losses\.Loss object"):
        step(X, X, tf.ones(4))
    step = compile_step(model, keras.losses.MeanSquaredError(), "sgd", "1MiB", verbose=0)
    assert step(X, X, tf.ones(4)) < first


def test_a_model_in_a_strategy():
    with mirrored().scope():
        model = small_model()
    with pytest.raises(remate.UnsupportedError, match="outside the strategy's scope"):
        profile(model, "mse", X, X)
    assert "dense" in str(profile(small_model(), "mse", X[:2], X[:2], steps=1))


def test_a_loop_over_replicas():
    strategy = mirrored()
    with strategy.scope():
        total = tf.Variable(
            0.0,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )

    def add():
        total.assign_add(1.0)

    def repeat(body):
        tf.while_loop(lambda i: i < 3, lambda i: [body() or i + 1], [0])

    with pytest.raises(remate.UnsupportedError, match=r"move it inside strategy\.run"):
        function(lambda: repeat(lambda: strategy.run(add)), "1MiB")()
    function(lambda: strategy.run(lambda: repeat(add)), "1MiB", verbose=0)()
    assert total.numpy() == 6


def test_the_profiler(tmp_path):
    planned = function(tf.sin, "1MiB", verbose=0)
    planned(X)
    with (
        tf.profiler.experimental.Profile(str(tmp_path)),
        pytest.raises(remate.UnsupportedError, match="once every shape of batch has had a step"),
    ):
        planned(X[:2])
    expected = planned(X[:2])
    with tf.profiler.experimental.Profile(str(tmp_path)):
        assert np.array_equal(planned(X[:2]), expected)


def test_a_graph_of_the_first_version():
    with tf.Graph().as_default():
        x = tf.compat.v1.placeholder(tf.float32, (None, None))
        with pytest.raises(remate.UnsupportedError, match=r"use remate\.tensorflow\.gradients"):
            function(tf.sin, "1MiB")(tf.ones(4))
        with pytest.raises(ValueError, match="give it one"):
            gradients(tf.sin(x), x, budget="1MiB", batch_size=4)
        x.set_shape((4, 4))
        hidden = tf.sin(x)
        y = tf.sin(hidden)
        with pytest.raises(ValueError, match="add_to_collection"):
            gradients(y, x)
        tf.compat.v1.add_to_collection("checkpoints", hidden)
        ways = [{}, {"checkpoints": "memory"}, {"budget": "1MiB", "verbose": 0}]
        fetches = [tf.gradients(y, x), *(gradients(y, x, **way) for way in ways)]
        with tf.compat.v1.Session() as session:
            expected, *results = session.run(fetches, {x: floats(4, 4)})
    assert [np.array_equal(each, expected) for each in results] == [True] * 3


def test_a_seeded_op_when_the_pipeline_grows():
    def train(model):
        data = tf.data.Dataset.range(2).map(lambda at: (tf.fill((1024, 4), 0.5),) * 2)
        with grappler_off():
            for ahead in (1, 4):
                model.fit(data.prefetch(ahead), verbose=0, shuffle=False)
        return state_of(model)

    def assert_trains_alike(budget, *, follows):
        plain, limited = twins(lambda: small_model(Noisy(follows)))
        limit_memory(limited, budget, verbose=0)
        assert train(limited) == train(plain)

    assert_trains_alike("1MiB", follows=False)  # the first plan has room
    with pytest.raises(remate.UnsupportedError, match=r"pipeline holds more.*SeedGenerator"):
        assert_trains_alike("min", follows=False)
    assert_trains_alike("min", follows=True)
