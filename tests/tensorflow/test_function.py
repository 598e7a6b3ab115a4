"""`remate.tensorflow.function`, on steps that are written by hand."""

import collections
import functools

import numpy as np
import pytest
import tensorflow as tf

import remate
from keras_checks import Trainee, handwritten
from keras_models import floats, perceptron
from remate.tensorflow import function, measure

Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.kernels
def test_gradient_tape_step():
    trainee = Trainee(*perceptron())
    step = function(handwritten(trainee), "60%", verbose=0)
    trainee.assert_promises(step, trainee.train_plainly())


@pytest.mark.kernels
def test_plan_survives_inside_an_ordinary_tf_function():
    trainee = Trainee(*perceptron())
    step = function(tf.function(handwritten(trainee)), "60%", verbose=0)
    outer = tf.function(lambda x, y: step(x, y), autograph=False)
    outer.get_concrete_function(trainee.x, trainee.y)
    outer.plan = step.plan
    trainee.assert_promises(outer, trainee.train_plainly())


def test_probes_fit_a_budget_that_rests_on_an_overwritten_input():
    step = function(lambda x: tf.reduce_sum(tf.sin(tf.tile(x, [1024]))), "5MiB", verbose=0)
    x = tf.constant(floats(1024))
    assert 2**22 <= measure(lambda: step(x)).added_bytes <= 5 * 2**20


def test_arguments_and_results_keep_their_structure():
    traces = []

    @function(budget="1MiB", verbose=0)
    def combine(pair, total, *, scale=1, extra=None):
        """Adds up."""
        traces.append(scale)
        total.assign_add(tf.reduce_sum(pair.left))
        return {"pair": Pair(pair.right * scale, None), "extra": extra and extra["b"] - extra["a"]}

    first, second = tf.Variable(0.0), tf.Variable(10.0)
    pair = Pair(np.float32([1, 2]), tf.constant(3.0))
    result = combine(pair, first, scale=2, extra={"b": tf.constant(7), "a": tf.constant(2)})
    assert tf.nest.map_structure(lambda each: each and float(each), result) == {
        "pair": Pair(6.0, None),
        "extra": 5.0,
    }
    for total in (first, second, second):
        assert combine(pair, total)["extra"] is None
    assert (float(first), float(second), traces) == (6.0, 16.0, [2, 1, 1])
    assert combine.__doc__ == "Adds up."


def test_method_that_makes_its_variable_and_calls_another_planned_function():
    double = function(lambda x: 2 * x, "1MiB", verbose=0)

    class Counter(tf.Module):
        total = None

        @function(budget="1MiB", verbose=0)
        def add(self, x):
            if self.total is None:
                self.total = tf.Variable(0.0)
            self.total.assign_add(double(x))

    counters = Counter(), Counter()
    for counter in (*counters, counters[1]):
        assert counter.add(tf.constant(1.5)) is None
    assert [float(counter.total) for counter in counters] == [3.0, 6.0]
    assert double.plan is None


def test_iterators_tables_ragged_tensors_and_callbacks_work():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [5]), 0)
    words = iter(tf.data.Dataset.from_tensor_slices(["a", "b"]))
    seen = []

    def look_up(words, ragged):
        number = table.lookup(next(words))
        tf.py_function(lambda each: seen.append(int(each)), [number], [])
        return ragged + number

    planned = function(look_up, "1MiB", verbose=0)
    results = [planned(words, tf.ragged.constant([[1], [2, 3]])).to_list() for _ in range(2)]
    assert results == [[[6], [7, 8]], [[1], [2, 3]]]
    assert seen == [5, 0]


def test_what_cannot_be_planned_is_named():
    total = tf.Variable(tf.zeros(4))
    compiled = tf.function(lambda x: total.assign_add(x), jit_compile=True)
    with pytest.raises(remate.UnsupportedError, match="jit_compile"):
        function(compiled, "1GiB")(floats(4))
    with pytest.raises(remate.UnsupportedError, match=r"'counting'.*depends on data"):
        function(lambda n: tf.range(n, name="counting"), "1GiB")(tf.Variable(3))
    with pytest.raises(TypeError, match="callable"):
        function("1GiB")


def test_a_size_from_a_uniform_draw_is_planned_at_its_largest():
    generator = tf.random.Generator.from_seed(0)

    def ramp(sign=1):
        share = tf.random.stateless_uniform((), generator.make_seeds()[:, 0], 0.5, 1.0)
        count = tf.cast(2**19 * (1.5 + sign * share), tf.int32) | 1
        return tf.reduce_max(tf.range(tf.cast(count, tf.float32)))

    expected = [ramp() for _ in range(12)]
    generator.reset_from_seed(0)
    planned = function(ramp, "min", verbose=0)
    assert [planned() for _ in range(12)] == expected
    peak = max(measure(planned).added_bytes for _ in range(12))
    assert 0.9 * planned.plan.budget_bytes < peak <= planned.plan.budget_bytes
    with pytest.raises(remate.UnsupportedError, match="depends on data"):
        function(functools.partial(ramp, sign=-1))()
