"""What layers and traced functions have computed from the state that a load replaces."""

import contextlib
import sys
from collections.abc import Collection

from ckptstructs.adapters.imported import uses_tensorflow
from ckptstructs.adapters.keras import feature_space, layers
from ckptstructs.adapters.keras.layer_nodes import LAYERS, models_in
from ckptstructs.errors import CheckpointError, shortened
from ckptstructs.graph.nodes import Node, VariableNode
from ckptstructs.graph.traversal import reachable
from ckptstructs.live.walk import Walk


class DerivedState:
    """Make it before the load changes anything."""

    def __init__(
        self, live: Walk, active: list[Node], loaded: Collection[Node]
    ) -> None:
        self._live = live
        in_play = set(active)
        # A model has many layers, but of few classes.
        classes = set(map(type, live.objects_of(LAYERS)))
        deriving = set(filter(layers.derives_state, classes))
        spaces = set(filter(feature_space.is_class_of_one, classes))
        self._deriving = [
            node
            for node in live.of(LAYERS)
            if type(live.objects[node]) in deriving
            and node in in_play
            and any(
                type(c) is VariableNode and c in loaded for c in node.children.values()
            )
        ]
        states = [node for node in live.states if node in loaded]
        owners = [
            n.parent for n in states if n.parent and live.handler(n.parent) is LAYERS
        ]
        self._hooked = [
            n.parent for n in states if n.parent and live.states[n].reads_variables
        ]
        self._spaces = [
            live.objects[node]
            for node in live.of(LAYERS)
            if type(live.objects[node]) in spaces
            and any(inner in loaded for inner in reachable(node))
        ]
        self._changes = bool(self._deriving or owners)
        self._constants = {}
        if uses_tensorflow() and not sys.modules["tensorflow"].executing_eagerly():
            self._changes = False  # A graph has no traces to renew.
        if self._changes and uses_tensorflow():
            from ckptstructs.adapters.tensorflow.constants import Constants

            self._constants = {
                node.shown: Constants(live.objects[node])
                for node in (*self._deriving, *owners)
            }

    def inputs(self) -> set[Node]:
        """All that `recompute`, or a layer's own hooks, may read."""
        return {
            inner
            for node in (*self._deriving, *self._hooked)
            for inner in reachable(node)
        }

    def recompute(self) -> None:
        for node in self._deriving:
            self._live.objects[node].finalize_state()

    def recompute_quietly(self) -> None:
        """Recomputes for an undo, and hides errors: the first one is the one to report."""
        for node in self._deriving:
            with contextlib.suppress(Exception):
                self._live.objects[node].finalize_state()
        for held in self._constants.values():
            held.put_back()

    def note_as_adapted(self) -> None:
        for space in self._spaces:
            feature_space.note_if_adapted(space)

    def refresh_traces(self) -> None:
        """Retraces the models. Raises if anything else has traced the old state."""
        for model in models_in(self._live) if self._changes else ():
            layers.retrace(model)
        if not self._constants:
            return
        from ckptstructs.adapters.tensorflow.constants import still_traced

        if stale := still_traced(self._constants):
            raise CheckpointError(
                "Nothing was loaded: a tf.data pipeline, a tf.function or an outer model has "
                f"traced {shortened(stale)}, and would go on using the old vocabulary or "
                "statistics. Load first and make those afterwards, or delete them."
            )
