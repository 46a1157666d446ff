"""Weights that older writers laid out in another way, as tensors in today's layout."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ckptstructs.formats.foreign.base import ForeignFile
from ckptstructs.graph.dtypes import Array, Spec

# A weight's name, cut at its slashes, and its key.
Named = list[tuple[list[str], str]]
_OF_KERAS_1 = re.compile(
    r"(.+?)_([WUb](?:_[a-z])?|gamma|beta|running_mean|running_std|alphas"
    r"|depthwise_kernel|pointwise_kernel)"
)
_RECURRENT = {"W": "kernel", "U": "recurrent_kernel", "b": "bias"}
_GATES = ("ifco", "zrh")  # In today's order: those of an LSTM, and of a GRU.
# By class and data format, where Keras 1's axes go. It gave a Conv1D a second axis of one.
_AXES = {
    "conv1d channels_last": None,
    "conv1d channels_first": None,
    "conv2d channels_first": (2, 3, 1, 0),
    "conv2dtranspose channels_last": (0, 1, 3, 2),
    "conv2dtranspose channels_first": (2, 3, 0, 1),
    "conv3d channels_first": (2, 3, 4, 1, 0),
    "convlstmcell channels_first": (2, 3, 1, 0),
}


class OldLayouts:
    """Adds tensors to a file that are computed from others, and hides those.

    Attributes:
        by_class: For a kernel whose layout hangs on its layer, its keys by class and format.
    """

    def __init__(self, file: ForeignFile, *, is_keras_1: bool, is_theano: bool) -> None:
        self._file, self._is_keras_1, self._is_theano = file, is_keras_1, is_theano
        self.by_class: dict[str, dict[str, str]] = {}

    def modernised(
        self, weights: Named, is_convolution: Callable[[list[str]], bool]
    ) -> Named:
        """Takes one layer's flat list."""
        if self._is_keras_1:
            weights = [(_with_scope(parts), key) for parts, key in weights]
        scopes: dict[tuple[str, ...], dict[str, str]] = {}
        for parts, key in weights:
            scopes.setdefault(tuple(parts[:-1]), {})[parts[-1]] = key
        # Only their order tells weights of one name apart.
        if sum(map(len, scopes.values())) < len(weights):
            return weights
        found = []
        for own in scopes.values():
            self._join_gates(own)
            self._from_cudnn(own)
        for parts, _ in weights:
            own = scopes[tuple(parts[:-1])]
            name = parts[-1] if parts[-1] in own else _RECURRENT.get(parts[-1][0], "")
            if key := own.pop(name, ""):
                is_kernel = name in ("kernel", "recurrent_kernel", "W")
                if is_kernel and self._is_theano and is_convolution(parts):
                    key = self._flipped(key)
                if is_kernel and self._is_keras_1:
                    self._add_by_class(key)
                found.append(([*parts[:-1], name], key))
        return found

    def _add(
        self,
        keys: Sequence[str],
        shape: Sequence[int],
        make: Callable[..., Array],
        how: str = "converted",
    ) -> str:
        file, key = self._file, f"{keys[0]} ({how})"
        spec = Spec(file.tensors[keys[0]].dtype, tuple(shape))
        file.add(key, spec, lambda: make(*map(file.read, keys)))
        file.descriptions.update(keys if how == "converted" else [key])
        return key

    def _shape(self, key: str) -> tuple[int, ...]:
        return self._file.tensors[key].shape

    def _join_gates(self, own: dict[str, str]) -> None:
        for gates in _GATES:
            if own.keys() == {
                f"{kind}_{gate}" for kind in _RECURRENT for gate in gates
            }:
                for kind, name in _RECURRENT.items():
                    keys = [own.pop(f"{kind}_{gate}") for gate in gates]
                    *others, units = self._shape(keys[0])
                    own[name] = self._add(
                        keys,
                        (*others, units * len(gates)),
                        lambda *a: np.concatenate(a, -1),
                    )

    def _from_cudnn(self, own: dict[str, str]) -> None:
        """cuDNN has two biases in one, and each gate's matrices the other way round."""
        if own.keys() != set(_RECURRENT.values()):
            return
        recurrent, bias = self._shape(own["recurrent_kernel"]), self._shape(own["bias"])
        if len(recurrent) != 2 or bias != (2 * recurrent[1],):
            return
        if recurrent[1] not in (3 * recurrent[0], 4 * recurrent[0]):
            return
        gates = recurrent[1] // recurrent[0]
        for name in ("kernel", "recurrent_kernel"):
            turn = partial(_each_gate_turned, gates=gates)
            own[name] = self._add([own[name]], self._shape(own[name]), turn)
        if gates == 4:
            own["bias"] = self._add(
                [own["bias"]], recurrent[1:], lambda b: b.reshape(2, -1).sum(0)
            )
        else:
            own["bias"] = self._add(
                [own["bias"]], (2, recurrent[1]), lambda b: b.reshape(2, -1)
            )

    def _flipped(self, key: str) -> str:
        """Theano convolves, where all later backends correlate."""
        axes = tuple(range(len(self._shape(key)) - 2))
        return (
            self._add([key], self._shape(key), partial(np.flip, axis=axes))
            if axes
            else key
        )

    def _add_by_class(self, key: str) -> None:
        shape = self._shape(key)
        for layer, axes in _AXES.items():
            if axes and len(axes) == len(shape):
                turned = [shape[axis] for axis in axes]
                new = self._add([key], turned, partial(np.transpose, axes=axes), layer)
            elif not axes and len(shape) == 4 and 1 in (shape[1], shape[3]):
                # With Theano's order of axes, it was (filters, channels, length, 1).
                order = (0, 1, 2, 3) if shape[1] == 1 else (2, 3, 1, 0)
                squeezed = [shape[axis] for axis in order if axis != order[1]]
                new = self._add([key], squeezed, partial(_squeezed, order=order), layer)
            else:
                continue
            self.by_class.setdefault(key, {})[layer] = new


def _with_scope(parts: list[str]) -> list[str]:
    """Splits a name of Keras 1, which joined a layer's and a weight's with an underscore."""
    match = _OF_KERAS_1.fullmatch(parts[-1]) if len(parts) == 1 else None
    return list(match.groups()) if match else parts


def _each_gate_turned(kernel: Array, gates: int) -> Array:
    """A kernel in which each gate's block has the values of its transpose, in their order."""
    rows, units = len(kernel), kernel.shape[1] // gates
    blocks = (
        kernel.reshape(rows, gates, units)
        .transpose(1, 0, 2)
        .reshape(gates, units, rows)
    )
    return blocks.transpose(2, 0, 1).reshape(kernel.shape)


def _squeezed(kernel: Array, order: Sequence[int]) -> Array:
    return kernel.transpose(order)[:, 0]
