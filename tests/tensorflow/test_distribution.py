"""Replicas on two logical devices, and on two workers. The budget is for each replica."""

import json
import os
import socket
import subprocess
import sys

import keras
import pytest
import tensorflow as tf

import remate.tensorflow
from keras_checks import CROSS_ENTROPY, grappler_off, mirrored, size_of, was_recomputed
from keras_models import CLASSES, floats, integers, perceptron, tower

pytestmark = pytest.mark.kernels
BUDGET = 8 * 2**20


def make_model(strategy):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = perceptron(keras.layers.BatchNormalization())[0]
        model.compile("adam", CROSS_ENTROPY)
        model.optimizer.build(model.trainable_variables)
    return model


def make_dataset():
    return tf.data.Dataset.from_tensor_slices((floats(8192, 16), integers(8192))).batch(8192)


def local_state(strategy, model):
    variables = [each.value for each in model.variables + model.optimizer.variables]
    return [part for each in variables for part in strategy.experimental_local_results(each)]


def replica_step(model):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = CROSS_ENTROPY(y, model(x, training=True))
        weights = model.trainable_variables
        model.optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    return step


def check_way(strategy, way):
    """Train twice in one of the ways that Remate offers, and plainly."""
    plain, model = make_model(strategy), make_model(strategy)
    dataset = make_dataset()
    batch = next(iter(strategy.experimental_distribute_dataset(dataset)))
    batch_bytes = size_of(strategy.experimental_local_results(batch))
    plain_step = replica_step(plain)
    train_plainly = tf.function(lambda: strategy.run(plain_step, batch))
    if way == "fit":
        planned = remate.tensorflow.limit_memory(model, BUDGET, verbose=0)
        batch_bytes = 0  # `fit` makes its own
        train_plainly, train = (
            lambda each=each: each.fit(dataset, verbose=0, shuffle=False) for each in (plain, model)
        )
    elif way == "function":
        planned = remate.tensorflow.function(replica_step(model), BUDGET, verbose=0)
        train = tf.function(lambda: strategy.run(planned, batch))
    else:
        planned = remate.tensorflow.compile_step(
            model, CROSS_ENTROPY, model.optimizer, BUDGET, verbose=0
        )

        def train():
            planned(*batch)

    # Replicas on the CPU share one allocator.
    replicas = len(strategy.extended.worker_devices)
    for _ in range(2):
        with grappler_off():
            train_plainly()
        held = size_of(local_state(strategy, model)) + batch_bytes
        assert held + remate.tensorflow.measure(train).added_bytes <= replicas * BUDGET
    assert was_recomputed(planned.plan)
    assert planned.plan.plain_peak_bytes > BUDGET
    states = [
        [part.numpy().tobytes() for part in local_state(strategy, each)] for each in (plain, model)
    ]
    assert states[0] == states[1]
    assert model.optimizer.iterations.numpy() == 2


@pytest.mark.parametrize("way", ["compile_step", "function", "fit"])
def test_mirrored(way):
    check_way(mirrored(), way)


@pytest.mark.parametrize("rows", [(512, 512), (512, 300), (40, 512)])
def test_replicas_exchange_an_embeddings_gradient(rows):
    strategy, models = mirrored(), []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            tokens = keras.Input((8,), dtype="int32")
            x = keras.layers.Flatten()(tower(keras.layers.Embedding(50, 64)(tokens)))
            models.append(model := keras.Model(tokens, keras.layers.Dense(CLASSES)(x)))
            model.compile("adam", CROSS_ENTROPY)
            model.optimizer.build(model.trainable_variables)

    def share(context):
        count = rows[context.replica_id_in_sync_group]
        return tf.constant(integers(count, 8, below=50)), tf.constant(integers(count))

    batch = strategy.experimental_distribute_values_from_function(share)
    with grappler_off():
        tf.function(lambda: strategy.run(replica_step(models[0]), batch))()
    planned = remate.tensorflow.function(replica_step(model), "min", verbose=0)
    held = size_of([local_state(strategy, model), strategy.experimental_local_results(batch)])
    added = remate.tensorflow.measure(lambda: strategy.run(planned, batch)).added_bytes
    assert held + added <= 2 * planned.plan.budget_bytes
    assert was_recomputed(planned.plan)
    states = [[part.numpy().tobytes() for part in local_state(strategy, each)] for each in models]
    assert states[0] == states[1]


def test_the_refusal_of_loss_scaling_names_a_way_out():
    with mirrored().scope():
        layer = keras.layers.Dense(CLASSES, dtype="mixed_float16")
        model = keras.Sequential([keras.Input((16,)), layer])
        model.dtype_policy = "mixed_float16"
        remate.tensorflow.limit_memory(model, BUDGET, verbose=0)
        model.compile("sgd", CROSS_ENTROPY)
        with pytest.raises(remate.UnsupportedError, match="auto_scale_loss=False"):
            model.fit(make_dataset(), verbose=0, shuffle=False)
        model.compile("sgd", CROSS_ENTROPY, auto_scale_loss=False)
    model.fit(make_dataset(), verbose=0, shuffle=False)
    assert model.optimizer.iterations.numpy() == 1


def test_a_batch_that_is_not_split_is_refused():
    model = make_model(mirrored())
    step = remate.tensorflow.compile_step(model, CROSS_ENTROPY, model.optimizer, BUDGET)
    with pytest.raises(ValueError, match="experimental_distribute_dataset"):
        step(floats(8, 16), integers(8))


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def test_two_workers():
    cluster = {"worker": [free_address(), free_address()]}
    workers = []
    for index in range(2):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = {**os.environ, "TF_CONFIG": config, "no_proxy": "127.0.0.1"}
        workers.append(subprocess.Popen([sys.executable, __file__], env=environment))
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def check_a_sparse_gradient_is_refused(strategy):
    with strategy.scope():
        model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(9, 10)])
        model.compile("sgd", CROSS_ENTROPY)
    planned = remate.tensorflow.function(replica_step(model), BUDGET, verbose=0)
    with pytest.raises(remate.UnsupportedError, match="another worker's sparse gradient"):
        strategy.run(planned, (tf.constant(integers(8, below=9)), tf.constant(integers(8))))


if __name__ == "__main__":
    workers = tf.distribute.MultiWorkerMirroredStrategy()
    for way in ("compile_step", "function"):
        check_way(workers, way)
    check_a_sparse_gradient_is_refused(workers)
