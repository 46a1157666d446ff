"""Keras 3 ignores a raw `tf.Variable`, so each gets a proxy that shares its storage."""

import weakref
from typing import Any

import keras
from keras.src.backend.common.dtypes import ALLOWED_DTYPES

from ckptstructs.adapters.keras.classes import (
    is_raw_variable,
)


class Proxy(keras.Variable):  # type: ignore[misc]
    def __init__(self, raw: Any, path: str) -> None:
        self._raw = raw
        super().__init__(
            lambda shape, dtype: raw,
            shape=tuple(raw.shape),
            dtype=raw.dtype.name,
            trainable=raw.trainable,
            autocast=False,
            name=path.split("/")[-1],
        )
        self._value = raw
        # Raw variables are mostly all called "Variable", and paths must be unique.
        self.__dict__.update(path=path, _path=path)  # The first is for Keras 3.3.
        self._constraint = raw.constraint

    # Keras would allocate storage in one of these, now or after a symbolic build.

    def _initialize(self, value: Any) -> None:
        self._value = self._raw

    def _deferred_initialize(self) -> None:
        pass


# A proxy keeps its variable alive, so that id is not reused while it is listed.
_PROXIES: weakref.WeakValueDictionary[int, Proxy] = weakref.WeakValueDictionary()


def for_keras(variable: Any, path: str = "") -> Any:
    """`variable` as Keras must see it, or None if Keras cannot describe it."""
    if not is_raw_variable(variable):
        return variable
    proxy = _PROXIES.get(id(variable))
    if proxy is None and can_describe(variable):
        proxy = _PROXIES[id(variable)] = Proxy(variable, path)
    return proxy


def can_describe(raw: Any) -> bool:
    return raw.shape.is_fully_defined() and raw.dtype.name in ALLOWED_DTYPES


def original(member: Any) -> Any:
    return member._raw if isinstance(member, Proxy) else member
