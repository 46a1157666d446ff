"""TensorFlow or, where it is not installed, a stand-in that skips whatever calls it."""

import importlib.util

import pytest

HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None

# It comes with torch's CUDA builds, and crashes Python if it is imported after TensorFlow.
if importlib.util.find_spec("triton"):
    importlib.import_module("triton")


class _Absent:
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args, **kwargs):
        pytest.skip("TensorFlow is not installed", allow_module_level=True)

    def __instancecheck__(self, value):
        return False

    def __mro_entries__(self, bases):
        return (type("Absent", (), {"__new__": self}),)


tf = importlib.import_module("tensorflow") if HAS_TENSORFLOW else _Absent()
