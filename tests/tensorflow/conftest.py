import os

import pytest

pytest.register_assert_rewrite("keras_checks")

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["KERAS_BACKEND"] = "tensorflow"
if os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0":
    # oneDNN's own allocator does not report small blocks.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")


def pytest_configure():
    import tensorflow as tf

    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
