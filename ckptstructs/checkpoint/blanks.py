"""The weights of a new root whose initializers have been put off, in any framework."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ckptstructs.adapters.keras import blanks as keras_blanks
from ckptstructs.graph.nodes import Node, VariableNode
from ckptstructs.live.leaves import ArrayLeaf
from ckptstructs.live.walk import Walk


class Blanks:
    """A weight is blank until something reads it, a load fills it, or it is initialised."""

    def __init__(self) -> None:
        self._draws: Any = None
        if sys.modules.get("torch"):
            from ckptstructs.adapters.torch.draws import Draws

            self._draws = Draws()
        is_possible = keras_blanks.are_possible()
        self._keras = keras_blanks.KerasBlanks(self._draws) if is_possible else None
        # What would initialise each variable that a load has taken, by its id.
        self._taken: dict[int, Callable[[], object]] = {}

    @contextlib.contextmanager
    def putting_off(self) -> Iterator[None]:
        """What this thread makes meanwhile is blank."""
        with contextlib.ExitStack() as stack:
            if self._draws:
                stack.enter_context(self._draws)
            if self._keras:
                stack.enter_context(self._keras.putting_off())
            yield

    def _is_blank(self, variable: Any) -> bool:
        if keras_blanks.is_blank(variable) or id(variable) in self._taken:
            return True
        is_filled = type(variable) is not ArrayLeaf or variable.is_filled
        tensor = getattr(variable, "_value", None)
        return bool(self._draws and is_filled and self._draws.is_blank(tensor))

    def initialise(self, live: Walk, nodes: Collection[Node]) -> None:
        """Gives these variables their first values, if they lack them."""
        wanted = [live.objects[node] for node in nodes]
        for variable in wanted:
            self._taken.pop(id(variable), list)()
            keras_blanks.fill(variable)
        if self._draws:
            self._draws.replay_for(
                *(
                    [getattr(variable, "_value", None) for variable in some]
                    for some in (wanted, live.variables())
                )
            )

    def initialise_all_but(self, live: Walk, loaded: Collection[Node]) -> set[Node]:
        """Returns those of the `loaded` variables that are still blank."""
        blank = {node for node in loaded if self._is_blank(live.objects[node])}
        others = [
            n for n in live.nodes if isinstance(n, VariableNode) and n not in blank
        ]
        self.initialise(live, others)
        return blank

    def hand_over(self, live: Walk, blank: Collection[Node]) -> None:
        """Leaves these to a load, and initialises what Keras has made outside the root."""
        for variable in filter(keras_blanks.is_blank, map(live.objects.get, blank)):
            self._taken[id(variable)] = keras_blanks.release(variable)
        self._fill_the_rest()

    def _fill_the_rest(self) -> None:
        for variable in self._keras.waiting() if self._keras else ():
            keras_blanks.fill(variable)

    def initialise_all(self) -> None:
        """After a failure, for what the user may still hold."""
        self._fill_the_rest()
        for initialise in self._taken.values():
            initialise()
        if self._draws:
            self._draws.replay_all()
