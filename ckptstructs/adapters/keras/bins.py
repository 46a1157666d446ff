"""What a Discretization layer has learned."""

from typing import Any

import numpy as np

from ckptstructs.adapters.keras.classes import (
    is_variable,
)
from ckptstructs.live.leaves import (
    Arrays,
)
from ckptstructs.live.states import State, Stored


class BinBoundaries(State):
    def read(self, session: Any) -> Arrays:
        boundaries = self.owner.bin_boundaries
        return {"": np.array([] if boundaries is None else list(boundaries), "float64")}

    def objection(self, arrays: Stored, session: Any) -> str | None:
        if not self._is_summary(arrays) and len(arrays[""]) >= self.owner.num_bins:
            return f"has {len(arrays['']) + 1} bins in the file, {self.owner.num_bins} here"
        return None

    @staticmethod
    def _is_summary(arrays: Arrays) -> bool:
        """Whether the file has a summary in place of the boundaries.

        Keras 2's own checkpoints hold the quantiles that the boundaries come from.
        """
        return bool(arrays[""].ndim == 2)

    def write(self, arrays: Arrays, session: Any) -> None:
        layer = self.owner
        if not self._is_summary(arrays):
            layer.bin_boundaries = arrays[""].tolist() or None
            return
        if is_variable(layer.summary):
            layer.summary.assign(arrays[""])
        else:
            layer.summary = arrays[""]
        layer.finalize_state()
