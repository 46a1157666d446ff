import gc
import os
import pathlib
import signal
import tempfile
import uuid

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

import pytest
from hypothesis import settings

from tests import modes
from tests.optional import HAS_TENSORFLOW, tf
from tests.storage import servers
from tests.support import (
    ON_TENSORFLOW,
    keras,
    needs_jax,
    needs_keras_2,
    needs_torch,
    python,
)

# Two devices for MirroredStrategy. This must precede TensorFlow's first op.
if HAS_TENSORFLOW:
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0],
        [tf.config.LogicalDeviceConfiguration()] * 2,
    )
else:
    collect_ignore = ["adapters/test_checkpointable.py"]
# A shell starts a background job with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that only some stacks can run, so that those stacks choose them."""
    for item in items:
        marks = list(item.iter_markers())
        if any(mark is needs_keras_2.mark for mark in marks):
            item.add_marker("keras_2")
        if any(
            mark is needs.mark for mark in marks for needs in (needs_jax, needs_torch)
        ):
            item.add_marker("backend")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips a test of a layer that Keras itself runs on TensorFlow, if that is absent."""
    try:
        return (yield)
    except ImportError as error:
        if HAS_TENSORFLOW or "pip install tensorflow" not in str(error):
            raise
        pytest.skip("Keras needs TensorFlow for this")


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Spares each collection the frameworks' millions of objects, and those of earlier tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(params=modes.MODES if ON_TENSORFLOW else ["eager"])
def mode(request):
    """Runs a test eagerly, under `tf.function`, and in a graph with a session."""
    with modes.MODES[request.param]() as entered:
        yield entered


@pytest.fixture
def mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    yield
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture(scope="session")
def two_replicas():
    # Only one: a second strategy would reuse the keys of its collective ops.
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture
def start_python():
    """Starts processes that end with the test."""
    started = []

    def start(*arguments, **options):
        started.append(python(*arguments, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights"


@pytest.fixture
def memory_folder(tmp_path):
    """For tests that save thousands of times, since a disk is slow to delete files."""
    if not os.access("/dev/shm", os.W_OK):
        yield tmp_path
        return
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield pathlib.Path(folder)


@pytest.fixture(scope="session")
def _moto():
    pytest.importorskip("moto")
    s3fs = pytest.importorskip("s3fs")
    with servers.moto() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in {
            **servers.ENVIRONMENT,
            "AWS_ENDPOINT_URL": server.url,
        }.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem().mkdir("bucket")
        yield server


@pytest.fixture
def s3(_moto):
    """A server on loopback. Its `folder` is new."""
    _moto.reset()
    _moto.folder = f"s3://bucket/{uuid.uuid4().hex}"
    return _moto


@pytest.fixture
def no_build_configs(monkeypatch):
    """Has saves note none, as those of earlier releases did not."""
    monkeypatch.setattr(
        "ckptstructs.adapters.keras.build_configs.of", lambda layer: None
    )
