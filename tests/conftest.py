import os
import tempfile
from pathlib import Path
from unittest import mock

from tests import quick

# Set before any framework is imported. The processes that tests start inherit it.
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # Tests compare bits, fork, and split the CPU into devices.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_NUM_CPU_DEVICES": "2",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MPLBACKEND": "Agg",
    "OMP_NUM_THREADS": "1",  # Each core has a test process of its own.
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TF_NUM_INTRAOP_THREADS": "1",
    "XLA_FLAGS": quick.XLA_FLAGS,
}
os.environ.update(ENVIRONMENT | dict(os.environ))
# Those processes must import this checkout, whichever one is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
)

import hypothesis
import keras
import pytest
from keras.src.utils.naming import reset_uids  # `clear_session` also drops the backend's caches.

from kerasx._util import _retries
from kerasx.loop import signals

pytest_plugins = ["tests.selection"]

hypothesis.settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    # Devices are fixed at first use, so the split cannot wait for the tests that need it.
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )

if keras.backend.backend() == "jax":
    import jax

    # JAX reads the flags at its first program. TensorFlow's XLA would abort on JAX's own.
    with mock.patch.dict(os.environ, XLA_FLAGS=quick.jax_flags()):
        jax.jit(lambda: 0)()
    COMPILED = tempfile.TemporaryDirectory()  # The first process's serves those that it starts.
    quick.share_compiled_programs(os.environ.setdefault("KERASX_TEST_PROGRAMS", COMPILED.name))

quick.speed_up_tracing(optimizes=False)
_retries.PAUSES = (0,) * len(_retries.PAUSES)
# It would watch the process that runs the tests for good, and end it if the machine is busy.
signals.Notice._end_process_if_it_hangs = lambda notice: None


@pytest.fixture(autouse=True)
def _fresh_keras():
    """Makes a test's seeds and layer names the same, whichever tests ran before it."""
    keras.utils.set_random_seed(0)
    reset_uids()
    yield
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture(autouse=True)
def _graph_optimizer(request):
    if keras.backend.backend() == "tensorflow":
        quick.optimize_graphs(request.node.get_closest_marker("optimized"))


@pytest.fixture(scope="session")
def mirrored():
    """One for all tests: each strategy numbers its collectives from the start, and they collide."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
