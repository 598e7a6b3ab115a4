"""The promises, checked against the allocator and against a plain step written here."""

import contextlib
import functools
import gc

import keras
import tensorflow as tf

import remate.tensorflow

CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@contextlib.contextmanager
def grappler_off():
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def size_of(tensors):
    parts = [
        tf.nest.flatten(each, isinstance(each, tf.SparseTensor))
        for each in tf.nest.flatten(tensors)
    ]
    return sum(tensor.numpy().nbytes for tensor in tf.nest.flatten(parts))


def was_recomputed(plan):
    return len(plan.steps) > len(set(plan.steps))


def twins(make):
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        models.append(make())
    return models


def state_of(model):
    return [each.numpy().tobytes() for each in model.variables + model.optimizer.variables]


def assert_fits_alike(
    plain, limited, limit, *data, inputs=({}, {}), dataset_bytes=0, recomputes=True, **options
):
    """The dataset, which the budget leaves out, is the only other thing that `fit` allocates.

    `inputs` has the arguments that have a state, for each of the two models.
    """
    options = {"epochs": 2, "verbose": 0, "shuffle": False, **options}
    with grappler_off():
        expected = plain.fit(*data, **inputs[0], **options).history
    held = size_of(limited.variables + limited.optimizer.variables)
    gc.collect()
    added = remate.tensorflow.measure(
        lambda: limited.fit(*data, **inputs[1], **options)
    ).added_bytes
    assert held + added - dataset_bytes <= limit.plan.budget_bytes
    assert was_recomputed(limit.plan) or not recomputes
    assert limited.history.history == expected
    assert state_of(limited) == state_of(plain)


def train_alike(make, budget, batches, loss=CROSS_ENTROPY):
    """Holds each step to the budget and the end to plain bits, and returns each step's plan."""
    plain, limited = twins(make)
    for model in (plain, limited):
        model.compile("adam", loss)
        model.optimizer.build(model.trainable_variables)
    limit = remate.tensorflow.limit_memory(limited, budget, verbose=0)
    plans = []
    for batch in batches:
        with grappler_off():
            plain.train_on_batch(*batch)
        gc.collect()
        held = size_of(limited.variables + limited.optimizer.variables)
        added = remate.tensorflow.measure(
            lambda batch=batch: limited.train_on_batch(*batch)
        ).added_bytes
        assert held + added <= limit.plan.budget_bytes
        plans.append(limit.plan)
    assert state_of(limited) == state_of(plain)
    assert any(map(was_recomputed, plans))
    return plans


def handwritten(trainee):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = CROSS_ENTROPY(y, trainee.model(x, training=True))
        weights = trainee.model.trainable_variables
        trainee.optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    return step


class Trainee:
    """A model and its optimizer, trained from the same start again and again."""

    def __init__(self, model, x, y, optimizer="adam", loss=CROSS_ENTROPY):
        self.model, self.loss = model, loss
        self.x, self.y = tf.nest.map_structure(tf.constant, (x, y))
        self.optimizer = keras.optimizers.get(optimizer)
        self.optimizer.build(model.trainable_variables)
        self.variables = model.variables + self.optimizer.variables
        self._start = [variable.numpy() for variable in self.variables]

    def state(self):
        return [(variable.path, variable.numpy().tobytes()) for variable in self.variables]

    def reset(self):
        for variable, value in zip(self.variables, self._start, strict=True):
            variable.assign(tf.raw_ops.DeepCopy(x=value))  # or it may borrow NumPy's buffer

    def compile(self, budget, **options):
        options.setdefault("verbose", 0)
        return remate.tensorflow.compile_step(
            self.model, self.loss, self.optimizer, budget, **options
        )

    def peak_of(self, step, batch=None):
        batch = batch or (self.x, self.y)
        held = size_of(self.variables) + size_of(batch)
        gc.collect()  # or garbage freed during the step would hide part of its peak
        losses = []
        added = remate.tensorflow.measure(lambda: losses.append(step(*batch))).added_bytes
        return held + added, float(losses[0])

    def train_plainly(self, batches=None, loss=None):
        """Returns the losses and the state that follows them."""

        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                value = (loss or self.loss)(y, self.model(x, training=True))
                if self.model.losses:
                    value += tf.add_n(self.model.losses)
                scaled = self.optimizer.scale_loss(value)
            weights = self.model.trainable_variables
            self.optimizer.apply(tape.gradient(scaled, weights), weights)
            return value

        self.reset()
        with grappler_off():
            losses = [float(step(*batch)) for batch in batches or [(self.x, self.y)] * 3]
        return losses, self.state()

    def assert_promises(self, step, expected, batches=None):
        """Train with `step`, and return each step's measured peak."""
        self.reset()
        before = self.state()
        peaks, losses = [], []
        for batch in batches or [None] * 3:
            peak, loss = self.peak_of(step, batch)
            assert peak <= step.plan.peak_bytes <= step.plan.budget_bytes
            peaks.append(peak)
            losses.append(loss)
            if len(peaks) == 1:
                assert was_recomputed(step.plan)
        assert losses == expected[0]
        pairs = zip(self.state(), expected[1], strict=True)
        assert [ours[0] for ours, plain in pairs if ours != plain] == []
        assert self.state() != before
        return peaks

    def check(self, budget="70%", plain_loss=None):
        self.assert_promises(self.compile(budget), self.train_plainly(loss=plain_loss))


@functools.cache
def mirrored():
    """Each strategy numbers its collectives from the same start, so two in a process collide."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
