"""The replacements for `tf.gradients`, in Sessions and inside `tf.function`."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import gradients as gradients_module

import remate
import remate.tensorflow
from keras_checks import grappler_off, size_of
from keras_models import floats, integers
from remate.tensorflow import gradients, gradients_memory, measure, peak_memory

v1 = tf.compat.v1
pytestmark = pytest.mark.kernels


def session(*, grappler=True):
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = not grappler
    opened = v1.Session(config=config)
    opened.run(v1.global_variables_initializer())
    return opened


def traced_run(opened, fetches, feed=None):
    metadata = v1.RunMetadata()
    options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE)
    return opened.run(fetches, feed, options, metadata), peak_memory(metadata)["/cpu:0"]


def repeats():
    ops = v1.get_default_graph().get_operations()
    return [op.type for op in ops if op.name.startswith("recomputed/") and op.type != "Identity"]


def mnist_logits(images, *, use_resource):
    def weights(*shape):
        return v1.Variable(0.05 * floats(*shape), use_resource=use_resource)

    x = images
    for channels, filters in ((1, 32), (32, 64)):
        x = tf.nn.conv2d(x, weights(5, 5, channels, filters), 1, "SAME")
        x = tf.nn.max_pool2d(tf.nn.relu(tf.nn.bias_add(x, weights(filters))), 2, 2, "VALID")
        v1.add_to_collection("checkpoints", x)
    x = tf.nn.relu(tf.reshape(x, (-1, 7 * 7 * 64)) @ weights(7 * 7 * 64, 1024) + weights(1024))
    return tf.nn.dropout(x, 0.4, seed=1) @ weights(1024, 10)


def train_mnist(differentiate, monkeypatch, *, use_resource=False):
    """Returns ten losses and the repeated ops. Logits can still be fetched without labels."""
    monkeypatch.setattr(gradients_module, "gradients", differentiate)
    with tf.Graph().as_default():
        v1.set_random_seed(1)
        images = v1.placeholder(tf.float32, (None, 28, 28, 1))
        labels = v1.placeholder(tf.int32, (None,))
        logits = mnist_logits(images, use_resource=use_resource)
        loss = tf.reduce_mean(
            tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(labels, 10), logits)
        )
        train = v1.train.GradientDescentOptimizer(0.01).minimize(loss)
        feed = {images: floats(16, 28, 28, 1), labels: integers(16)}
        with session(grappler=False) as opened:
            losses = [opened.run([loss, train], feed)[0] for _ in range(10)]
            assert opened.run(logits, {images: feed[images][:3]}).shape == (3, 10)
        return losses, repeats()


@pytest.mark.parametrize(
    ("rule", "use_resource"), [("collection", False), ("memory", True), ("speed", False)]
)
def test_mnist_has_the_same_losses_when_patched_in(rule, use_resource, monkeypatch):
    expected, _ = train_mnist(v1.gradients, monkeypatch, use_resource=use_resource)
    patch = getattr(remate.tensorflow, f"gradients_{rule}")
    losses, repeated = train_mnist(patch, monkeypatch, use_resource=use_resource)
    assert losses == expected
    assert losses[-1] < losses[0]
    assert "Relu" in repeated
    if rule != "memory":
        assert ("Conv2D" in repeated) == (rule == "collection")


def chain(x, depth):
    layers = []
    for _ in range(depth):
        x = tf.tanh(x)
        layers.append(x)
    return layers


def chain_peak(differentiate, depth):
    """In activations, with Grappler on."""
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, (2**17,))
        (gradient,) = differentiate(tf.reduce_sum(chain(x, depth)[-1]), x)
        with session() as opened:
            value, peak = traced_run(opened, gradient, {x: floats(2**17)})
    return value, peak / 2**19


@pytest.mark.parametrize("depth", [16, 64, 256])
def test_memory_of_a_chain_grows_as_the_square_root(depth):
    expected, plain_peak = chain_peak(tf.gradients, depth)
    value, peak = chain_peak(gradients_memory, depth)
    assert np.array_equal(value, expected)
    assert plain_peak >= depth
    assert peak <= 2 * depth**0.5 + 3


def test_budget_in_a_session_with_an_unknown_batch():
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, (None, 64))
        weight = v1.Variable(0.1 * floats(64, 64))
        h = x
        for _ in range(20):
            h = tf.tanh(h @ weight)
        loss = tf.reduce_mean(h)
        (expected,) = tf.gradients(loss, weight)
        with pytest.raises(ValueError, match="batch_size="):
            gradients(loss, weight, budget="8MiB")
        (planned,) = gradients(loss, weight, budget="8MiB", batch_size=4096, verbose=0)
        feed = {x: floats(4096, 64)}
        with session() as opened:
            value, peak = traced_run(opened, planned, feed)
            np.testing.assert_allclose(value, opened.run(expected, feed), rtol=1e-5, atol=1e-9)
        assert peak + feed[x].nbytes <= 8 * 2**20


@pytest.mark.parametrize("choice", ["list", "budget"])
def test_inside_tf_function(choice):
    table = tf.Variable(floats(50, 64))
    weights = [tf.Variable(0.1 * floats(64, 64)) for _ in range(16)]
    unused, tokens = tf.Variable(1.0), tf.constant(integers(4096, below=50))

    def differentiate(tokens, is_planned):
        layers = [tf.gather(table, tokens)]
        for weight in weights:
            layers.append(tf.tanh(layers[-1] @ weight))
        y = tf.cond(tokens[0] >= 0, lambda: tf.sin(layers[-1]), lambda: layers[-1])
        arguments = y, [table, *weights, unused], tf.ones_like(y) * 0.5
        if not is_planned:
            return tf.gradients(*arguments)
        if choice == "list":
            return gradients(*arguments, checkpoints=layers[::4])
        return gradients(*arguments, budget="13MiB", verbose=0)

    results, peaks = [], []
    for is_planned in (False, True):
        traced = tf.function(differentiate, autograph=False).get_concrete_function(
            tokens, is_planned
        )
        with grappler_off():
            added = measure(lambda run=traced: results.append(run(tokens))).added_bytes
        peaks.append(added + size_of([table, weights, tokens]))
    assert peaks[1] <= 13 * 2**20 < peaks[0]
    assert results[1][-1] is None
    assert isinstance(results[1][0], tf.IndexedSlices)
    for plain, planned in zip(results[0][:-1], results[1][:-1], strict=True):
        assert np.array_equal(tf.convert_to_tensor(plain), tf.convert_to_tensor(planned))


def test_a_budget_counts_what_the_runtime_folds_into_constants():
    x = tf.constant(floats(512, 512))

    def trace(budget):
        def differentiate(x):
            y = x
            for depth in range(8):
                y = tf.sin(y * tf.fill(x.shape, 1.0 + depth))
            return gradients(y, x, budget=budget, verbose=0)

        return tf.function(differentiate, autograph=False).get_concrete_function(x)

    with pytest.raises(remate.BudgetError) as refusal:
        trace("2MiB")
    traced = trace(refusal.value.smallest_budget)
    assert any(op.name.startswith("recomputed/Sin") for op in traced.graph.get_operations())
    with grappler_off():
        assert size_of(x) + measure(lambda: traced(x)).added_bytes <= refusal.value.smallest_budget


def test_bad_arguments_name_the_fault():
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, (1024,))
        y, stranger = chain(x, 4)[-1], tf.sin(x, name="stranger")
        with pytest.raises(ValueError, match="add_to_collection"):
            gradients(y, x)
        with pytest.raises(ValueError, match="'stranger:0' is not on the way"):
            gradients(y, x, checkpoints=[stranger])
        with pytest.raises(ValueError, match="'memroy'"):
            gradients(y, x, checkpoints="memroy")
        with pytest.raises(remate.BudgetError):
            gradients(y, x, budget=5000)
        switched = tf.raw_ops.Switch(data=y, pred=True, name="old")[1]
        with pytest.raises(remate.UnsupportedError, match=r"'old'.*control_flow_v2"):
            gradients_memory(switched, y)
    with pytest.raises(ValueError, match="FULL_TRACE"):
        peak_memory(v1.RunMetadata())
