"""Makes the tensors of a torch `state_dict` of a Keras model's weights, one at a time."""

from collections.abc import Callable, Mapping

import numpy as np

from ckptstructs.errors import CheckpointError
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Array, DType, Spec
from ckptstructs.layouts import steps
from ckptstructs.layouts.layout import WeightLayout
from ckptstructs.layouts.steps import Source


class ToTorch:
    """Computes torch's tensors from Keras's weights.

    `read` gives a weight by its path in the layout, and `dtype_of` has the type of each.

    Attributes:
        specs: The specs of the tensors that these weights make, with duplicates and constants.
        incomplete: The keys of which they make just a part.
    """

    def __init__(
        self,
        layout: WeightLayout,
        dtype_of: Mapping[str, DType],
        read: Callable[[str], Array],
    ) -> None:
        self._layout, self._read = layout, read
        self._paths: dict[str, list[str]] = {}
        shares: dict[str, dict[object, float]] = {}
        for path in filter(dtype_of.__contains__, layout.weights):
            source = layout.weights[path]
            for key in source.keys:
                self._paths.setdefault(key, []).append(path)
                share = steps.share_of(source, layout.shapes_of(source))
                shares.setdefault(key, {})[source.part()] = share
        self.incomplete = [
            key
            for key, parts in shares.items()
            if () not in parts and sum(parts.values()) < 1 - 1e-9
        ]
        self.specs = {
            key: Spec(dtype_of[own[0]], layout.shapes[key])
            for key, own in self._paths.items()
        }
        for key, array in layout.constants.items():
            self.specs[key] = Spec(dtypes.of_array(array), array.shape)
        for duplicate, key in layout.duplicates.items():
            self.specs |= {duplicate: self.specs[key]} if key in self.specs else {}

    def tensor(self, key: str) -> Array:
        layout = self._layout
        if (key := layout.duplicates.get(key, key)) in layout.constants:
            return layout.constants[key]
        spec = self.specs[key]
        whole, written = np.zeros(spec.shape, spec.dtype.numpy), dict[object, str]()
        for path in self._paths[key]:
            source = layout.weights[path]
            parts = source.undone(self._read(path), layout.shapes_of(source))
            values = parts[source.keys.index(key)]
            target = Source((key,), source.part()).made_of([whole])
            first = written.setdefault(source.part(), path)
            if first != path and not np.array_equal(target, values, equal_nan=True):
                raise CheckpointError(
                    f"{first} and {path} differ, but in torch they are one tensor, {key}. "
                    "Share one weight in the Keras model too."
                )
            target[...] = values
        return whole
