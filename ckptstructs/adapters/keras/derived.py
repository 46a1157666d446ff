"""What layers and traced functions have computed from the state that a load replaces."""

import contextlib
from collections.abc import Collection

from ckptstructs.adapters import uses_tensorflow
from ckptstructs.adapters.keras import feature_space, layers
from ckptstructs.adapters.kinds import Kind
from ckptstructs.adapters.walk import Walk
from ckptstructs.graph.nodes import Node, VariableNode
from ckptstructs.graph.traversal import reach


class DerivedState:
    """Make it before the load changes anything."""

    def __init__(
        self, live: Walk, active: list[Node], loaded: Collection[Node]
    ) -> None:
        self._live = live
        in_play = set(active)
        # A model has many layers, but of few classes.
        classes = set(map(type, live.objects_of(Kind.LAYER)))
        deriving = set(filter(layers.derives_state, classes))
        spaces = set(filter(feature_space.is_class_of_one, classes))
        self._deriving = [
            node
            for node in live.of_kind(Kind.LAYER)
            if type(live.objects[node]) in deriving
            and node in in_play
            and any(
                type(c) is VariableNode and c in loaded for c in node.children.values()
            )
        ]
        states = [node for node in live.states if node in loaded]
        owners = [
            n.parent for n in states if n.parent and live.kind(n.parent) is Kind.LAYER
        ]
        self._hooked = [
            n.parent for n in states if n.parent and live.states[n].reads_variables
        ]
        self._spaces = [
            live.objects[node]
            for node in live.of_kind(Kind.LAYER)
            if type(live.objects[node]) in spaces
            and any(inner in loaded for inner in reach(node))
        ]
        self._changes = bool(self._deriving or owners)
        self._constants = {}
        if self._changes and uses_tensorflow():
            from ckptstructs.adapters.tensorflow.constants import Constants

            self._constants = {
                node: Constants(live.objects[node])
                for node in (*self._deriving, *owners)
            }

    def inputs(self) -> set[Node]:
        """All that `recompute`, or a layer's own hooks, may read."""
        return {
            inner for node in (*self._deriving, *self._hooked) for inner in reach(node)
        }

    def recompute(self) -> None:
        for node in self._deriving:
            self._live.objects[node].finalize_state()

    def recompute_quietly(self) -> None:
        """For an undo. This may be what failed, and the first error is the one to report."""
        for node in self._deriving:
            with contextlib.suppress(Exception):
                self._live.objects[node].finalize_state()

    def note_as_adapted(self) -> None:
        for space in self._spaces:
            feature_space.note_if_adapted(space)

    def refresh_traces(self) -> list[str]:
        """Retraces the models. Returns the layers whose old state is traced elsewhere."""
        for model in self._live.models() if self._changes else ():
            layers.retrace(model)
        return [
            n.shown for n, held in self._constants.items() if held.are_still_in_use()
        ]
