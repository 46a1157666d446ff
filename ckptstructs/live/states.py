"""Live state that is no variable: a table, a vocabulary, what an object's methods give."""

import abc
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from ckptstructs.formats.bundle.keys import VALUE
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.nodes import Node, StateNode, StoredNode
from ckptstructs.graph.roles import Role
from ckptstructs.live import descriptions
from ckptstructs.live.descriptions import NOTHING, Decoder
from ckptstructs.live.handlers import DoesNotFitError, Handler, UnsavableError
from ckptstructs.live.leaves import Action, Arrays

METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"))


class Stored(Mapping[str, Array]):
    """What a file has for one state. Each array is read when it is asked for."""

    def __init__(
        self,
        file: WeightsFile,
        node: Node,
        left_out: Collection[Node] = (),
        unfolded: Collection[Node] = (),
    ) -> None:
        self.node, self._read = node, file.read
        self.decoder = Decoder(file.read, left_out, unfolded, file.read_regions)
        self._keys = node.keys if isinstance(node, StoredNode) else {}

    def __getitem__(self, suffix: str) -> Array:
        return self._read(self._keys[suffix])

    def __contains__(self, suffix: object) -> bool:
        return suffix in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class State(abc.ABC):
    """One object's few arrays, whose lengths only its values can tell.

    Attributes:
        attribute: The name that TensorFlow's own checkpoints give this state.
        reads_variables: Whether `write` looks at its owner's variables, which must then
            be loaded first.
    """

    attribute = VALUE
    role = Role.LEARNED
    reads_variables = False

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    @abc.abstractmethod
    def read(self, session: Any) -> Arrays: ...

    @abc.abstractmethod
    def write(self, arrays: Arrays, session: Any) -> None:
        """Takes the arrays that `objection` has last passed, or those of `snapshot`."""

    def locate(self, path_of: Callable[[Any], str | None]) -> None:  # noqa: B027
        """Learns what path a variable has in the file, if the state refers to variables."""

    def objection(self, arrays: Stored, session: Any) -> str | None:
        """Why `arrays` cannot be written here, if it cannot."""
        own = self.read(session)
        if _layout(arrays) != _layout(own):
            return f"holds {_layout(arrays)} in the file, {_layout(own)} here"
        return None

    def caution(self, arrays: Stored, session: Any) -> str | None:
        """What the user should know before `arrays` is written here, if anything."""
        return None

    def live_value(self) -> Any:
        """The tree of plain values and arrays that it is now, if it is one."""
        return NOTHING

    def fixed_size(self) -> int:
        """How many items it has, if a load must leave it as many. Otherwise 0."""
        return 0

    def snapshot(self, session: Any) -> Action:
        """Returns what puts the present state back."""
        present = self.read(session)
        return lambda: self.write(present, session)


def _layout(arrays: Arrays) -> str:
    return ", ".join(
        f"{dtypes.of_array(array).name} rows of shape {array.shape[1:]}"
        for _, array in sorted(arrays.items())
    )


class ObjectState(State):
    """State that `get` gives as a tree of plain values and arrays, and that `put` takes."""

    role = Role.OBJECT

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self._get, self._put = get, put
        self._incoming: Any = NOTHING

    def read(self, session: Any) -> Arrays:
        return descriptions.encode(self._get())

    def live_value(self) -> Any:
        try:
            return self._get()
        except Exception:  # A fresh object may have no state to tell yet.
            return NOTHING

    def objection(self, arrays: Stored, session: Any) -> str | None:
        if "" in arrays:
            return "is an array or a number in the file, and an object's state here"
        try:
            self._incoming = self._decoded(arrays)
        except DoesNotFitError as error:
            return str(error)
        return None

    def _decoded(self, arrays: Stored) -> Any:
        """What to hand to `put`. Raises DoesNotFitError if it has no place here."""
        return arrays.decoder.of_node(arrays.node, self.live_value())

    def write(self, arrays: Arrays, session: Any) -> None:
        state, self._incoming = self._incoming, NOTHING
        self._put(state)

    def snapshot(self, session: Any) -> Action:
        if (present := self.live_value()) is NOTHING:
            return lambda: None
        try:
            # Copied, since `put` may write into the arrays that `get` gave.
            copy = descriptions.copier(present)
        except UnsavableError:
            return partial(self._put, present)
        return lambda: self._put(copy(present))


def methods_of(value: Any) -> tuple[Any, Any] | None:
    """The pair of methods by which an object tells and takes its state, if it has one."""
    for names in METHODS:
        try:
            get, put = (getattr(value, name, None) for name in names)
        except LookupError:  # A dict whose attributes are its keys.
            return None
        if callable(get) and callable(put):
            return get, put
    return None


def state_node(walk: Any, state: State) -> Node:
    node = StateNode(state.attribute)
    node.role, walk.states[node] = state.role, state
    return node


class Stateful(Handler):
    """Handles objects that stay as they are, and whose state goes out and in."""

    def state(self, value: Any) -> State:
        raise NotImplementedError

    def can_be_root(self, value: Any) -> bool:
        return True

    def node(self, walk: Any, value: Any, slot: Any) -> Node:
        return state_node(walk, self.state(value))


class States(Stateful):
    """Handles the states that adapters make themselves, for a part of some object."""

    is_tracked = True

    def claims(self, value: Any) -> bool:
        return isinstance(value, State)

    def state(self, value: Any) -> State:
        state: State = value
        return state
