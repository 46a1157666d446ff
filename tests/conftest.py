import os
import random
import signal
import uuid

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

import pytest
from hypothesis import settings

from tests import modes
from tests.optional import HAS_TENSORFLOW, tf
from tests.storage import servers
from tests.support import ON_TENSORFLOW, keras, needs_keras_2, python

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


def pytest_addoption(parser):
    parser.addoption(
        "--cases",
        type=int,
        default=0,
        help="run so many cases of each test, chosen by the tox environment; 0 runs all",
    )
    parser.addoption("--whole", help="a marker whose tests keep all their cases")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if any(mark is needs_keras_2.mark for mark in item.iter_markers()):
            item.add_marker("keras_2")
    result = yield  # `-m` and `-k` choose first.
    if most := config.getoption("cases"):
        by_test, dropped = {}, set()
        whole = {"every_case", config.getoption("whole")}
        for item in items:
            if whole.isdisjoint(mark.name for mark in item.iter_markers()):
                by_test.setdefault(item.nodeid.partition("[")[0], []).append(item)
        for test, cases in by_test.items():
            random.Random(test + os.environ.get("TOX_ENV_NAME", "")).shuffle(cases)
            dropped.update(cases[most:])
        items[:] = [item for item in items if item not in dropped]
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips a test of a layer that Keras itself runs on TensorFlow, if that is absent."""
    try:
        return (yield)
    except ImportError as error:
        if HAS_TENSORFLOW or "pip install tensorflow" not in str(error):
            raise
        pytest.skip("Keras needs TensorFlow for this")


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
