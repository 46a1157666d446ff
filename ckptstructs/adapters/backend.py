"""Live state as saving and loading see it: what each kind must offer.

A `Backend` serves variables, whose shapes are known and which come in thousands. A
`State` is one object's few arrays, whose lengths only its values can tell.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptstructs.formats.bundle.keys import VALUE
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Array, Spec

Action = Callable[[], object]
# Arrays by the suffix that their key has in a checkpoint.
Arrays = Mapping[str, Array]


class Incoming(NamedTuple):
    """Contiguous memory to read new values into, and what then makes them count."""

    arrays: list[Array]
    assign: Action


class Backend(abc.ABC):
    """Moves the values of one kind of variable out and in, many at a time."""

    is_spread = False  # Far quicker than `isinstance`, for thousands of variables.

    @abc.abstractmethod
    def read(self, variables: Sequence[Any]) -> list[Array]:
        """The values. They may be views, which last until a variable next changes."""

    @abc.abstractmethod
    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        """The arrays may be the variables' own memory. Devices and sharding stay."""

    @abc.abstractmethod
    def keep(self, variables: Sequence[Any]) -> Action:
        """Returns what puts the present values back. It keeps none on an accelerator."""

    def fills_in_place(self, variables: Sequence[Any]) -> bool:
        """Whether `receive` would give the present memory of any of them."""
        return False

    def runs_own_code(self, variable: Any) -> bool:
        """Whether assigning runs a user's code, which may raise."""
        return False

    def is_read_jointly(self, variable: Any) -> bool:
        """Whether all workers must read it together, though only one of them writes."""
        return False


class State(abc.ABC):
    """State that is not a variable: a table, a vocabulary, a generator, a counter."""

    # The attribute name that TensorFlow's own checkpoints give this state.
    attribute = VALUE
    # Whether a save must fail if it cannot be read, and not merely warn.
    is_essential = True
    # Whether `write` looks at its owner's variables, which must then be loaded first.
    reads_variables = False

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    @abc.abstractmethod
    def read(self, session: Any) -> Arrays: ...

    @abc.abstractmethod
    def write(self, arrays: Arrays, session: Any) -> None: ...

    def locate(self, path_of: Callable[[Any], str | None]) -> None:  # noqa: B027
        """Learns what path a variable has in the file, if the state refers to variables."""

    def objection(self, arrays: Arrays, session: Any) -> str | None:
        """Why `arrays` cannot be written here, if they cannot."""
        own = self.read(session)
        if _layout(arrays) != _layout(own):
            return f"holds {_layout(arrays)} in the file, {_layout(own)} here"
        return None

    def caution(self, arrays: Arrays, session: Any) -> str | None:
        """What the user should know before `arrays` are written here, if anything."""
        return None

    def keep(self, session: Any) -> Action:
        """Returns what puts the present state back."""
        present = self.read(session)
        return lambda: self.write(present, session)

    def is_config_in_old_files(self) -> bool:
        """Whether TensorFlow's own savers leave it out, as the layer's config has it."""
        return False


def _layout(arrays: Arrays) -> str:
    return ", ".join(
        f"{dtypes.of_array(array).name} rows of shape {array.shape[1:]}"
        for _, array in sorted(arrays.items())
    )
