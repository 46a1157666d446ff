"""Plain data to a description with its arrays, and a file's nodes back to plain data.

Each type's handler says how. Nothing is pickled, and a file never causes an import.
"""

import contextlib
import enum
import gc
import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ckptstructs.errors import CheckpointError
from ckptstructs.graph import dtypes, forms, paths
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.nodes import (
    DESCRIPTION,
    MAX_DEPTH,
    PACKED,
    Node,
    StoredNode,
    form_of,
)
from ckptstructs.graph.regions import Region
from ckptstructs.graph.roles import PLAIN, Role
from ckptstructs.live.handlers import (
    At,
    DoesNotFitError,
    UnsavableError,
    handler_for,
    handler_of_tag,
)

# What stands where the root, or the file, has no value at all.
NOTHING: Any = type("Nothing", (), {})()
# A replay buffer has millions of small arrays. All but the first few share one tensor.
_MOST_NAMED = 1000
_SMALL_BYTES = 64 << 10
_NONSENSE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


def path_of(at: At) -> str:
    return "".join(f"/{paths.escape(str(key))}" for key in at)


def encode(value: Any) -> dict[str, Array]:
    """The tensors of nested state, by suffix. They may be views of its arrays.

    An array that lies across processes is not read, and is given as an `ArrayLeaf`.
    """
    encoder = Encoder()
    text = json.dumps(encoder.encode(value, ()), separators=(",", ":"))
    return {DESCRIPTION: np.array(text.encode(), object), **encoder.arrays()}


def inline(value: Any) -> Any:
    """A description that needs no tensors, for a key or the like."""
    try:
        return Encoder(is_inline=True).encode(value, ())
    except UnsavableError:
        return forms.SETTING


def copier(value: Any) -> Callable[[Any], Any]:
    """Returns what makes a copy of `value` as it is now, given the like of it."""
    encoder = Encoder()
    description = encoder.encode(value, ())
    arrays = {
        s: a.copy() for s, a in encoder.arrays().items() if s not in encoder.sharded
    }
    leaves = encoder.sharded
    undoing = [leaf.handler.backend(leaf).snapshot([leaf]) for leaf in leaves.values()]

    def copy(like: Any) -> Any:
        for undo in undoing:
            undo()
        decoder = Decoder(arrays.__getitem__)
        decoder.ready = {suffix: leaf.array for suffix, leaf in leaves.items()}
        return decoder.decode(description, like)

    return copy


class Encoder:
    def __init__(self, *, is_inline: bool = False) -> None:
        self._named: dict[str, Array] = {}
        self.sharded: dict[str, Any] = {}
        self._packed, self._is_inline = bytearray(), is_inline

    def arrays(self) -> dict[str, Array]:
        packed = {PACKED: np.frombuffer(self._packed, "u1")} if self._packed else {}
        return self._named | packed

    def encode(self, value: Any, at: At, key: Any = NOTHING) -> Any:
        """Describes a value, which is under `key` of what is `at` that place."""
        cls = type(value)
        if (
            (cls is float and value - value == 0)
            or (cls is str and value.isascii())
            or (cls is int and value.bit_length() < 1000)
        ):
            return value
        at = at if key is NOTHING else (*at, key)
        if len(at) > MAX_DEPTH // 2:
            raise UnsavableError("it holds itself, or is nested too deep")
        try:
            return handler_for(value).describe(value, self, at)
        except UnsavableError as error:
            if at and not error.names_its_path:
                error.args, error.names_its_path = (
                    (f"{error} at {path_of(at)[1:]}",),
                    True,
                )
            raise

    def store(self, array: Array, at: At) -> dict[str, Any]:
        """Returns the fields that say where the array's bytes are."""
        if self._is_inline:
            return {"hex": array.tobytes().hex()}
        if len(self._named) >= _MOST_NAMED and array.nbytes < _SMALL_BYTES:
            self._packed += array.tobytes()
            return {"span": [len(self._packed) - array.nbytes, len(self._packed)]}
        return {"key": self._name(array, at)}

    def store_sharded(self, leaf: Any, at: At) -> dict[str, Any]:
        """Stores the `ArrayLeaf` of an array that is saved by slices, and describes it."""
        if self._is_inline:
            raise UnsavableError("it lies across processes")
        self.sharded[suffix := self._name(leaf, at)] = leaf
        return {"key": suffix}

    def _name(self, array: Any, at: At) -> str:
        suffix = path_of(at) or "/"
        if suffix in self._named:
            suffix += f"#{len(self._named)}"
        self._named[suffix] = array
        return suffix


class Decoder:
    """Makes the values that a file describes.

    Every method takes `like`: what the root has in that place, or `NOTHING`. That gives
    new arrays their devices, and gives what is no state, such as functions.

    Attributes:
        ready: Arrays that need not be made, by their suffixes.
        in_root: The root's objects, which tell which of two classes of one name is meant.
    """

    ready: Mapping[str, Any] = {}
    in_root: Iterable[Any] = ()

    def __init__(
        self,
        read: Callable[[str], Array],
        left_out: Collection[Node] = (),
        unfolded: Collection[Node] = (),
        read_regions: Callable[[list[tuple[str, Region, Array]]], None] | None = None,
    ) -> None:
        """`read` gives a tensor by its key. The next two are those of the load's match."""
        self._read, self._left_out, self._unfolded = read, left_out, unfolded
        self._read_regions = read_regions
        self._keys: Mapping[str, str] = {}
        self._packed: dict[str, Array] = {}
        self._classes: dict[str, list[type]] = {}

    def of_node(self, node: Node, like: Any) -> Any:
        """The value of a node, with all under it."""
        with self.checked():
            return self._of_node(node, like)

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Words what a description that makes no sense raises."""
        try:
            yield
        except CheckpointError:
            raise
        except ImportError as error:
            raise DoesNotFitError(f"needs {error.name}, which is absent") from error
        except (*_NONSENSE, RecursionError) as error:
            raise DoesNotFitError(f"has a wrong description ({error!r})") from error

    def decode(self, description: Any, like: Any) -> Any:
        """Makes the value of a description, or of a node for a member that is not folded."""
        if isinstance(description, dict):
            return handler_of_tag(description["type"]).restore(description, like, self)
        if isinstance(description, list):
            return self.decode({"type": "list", "items": description}, like)
        if not isinstance(description, Node):
            return description
        if not (description.form or description.role in PLAIN):
            what = "an object's state" if description.role is Role.OBJECT else "weights"
            raise DoesNotFitError(f"has {what} in the file, at {description.path}")
        return self._of_node(description, like)

    def is_left_out(self, member: Any) -> bool:
        """Whether the save or this load has skipped it, or this load takes it elsewhere."""
        if isinstance(member, Node):
            return member in self._left_out or member.form == forms.SKIPPED
        return False

    def _of_node(self, node: Node, like: Any) -> Any:
        if not isinstance(node, StoredNode) or node in self._unfolded:
            form = form_of(node) or forms.UNTYPED
            return self.decode({**form, "members": node.members}, like)
        self._keys = node.keys
        if node.describe:
            return self.decode(node.describe(), like)
        if node.spec is None:
            raise DoesNotFitError("is a table or a frozen weight in the file")
        if node.form:
            spec = {"shape": node.spec.shape, "dtype": node.spec.dtype.name}
            return self.decode({**node.form, **spec, "key": ""}, like)
        array = self._read(node.keys[""])
        if array.ndim or isinstance(like, np.generic):
            return array[()]
        if dtypes.of_array(array) is dtypes.STRING and not isinstance(like, bytes):
            return array.item().decode(errors="surrogateescape")
        return array.item()

    def stored(self, description: Any) -> Array:
        """Undoes `Encoder.store`. The bytes are the caller's own."""
        if "hex" in description:
            return np.frombuffer(bytes.fromhex(description["hex"]), "u1").copy()
        if "key" in description:
            return self._read(self._keys.get(description["key"], description["key"]))
        key = self._keys.get(PACKED, PACKED)
        if key not in self._packed:
            self._packed = {key: self._read(key)}
        part: Array = self._packed[key][slice(*description["span"])]
        return part.copy()

    def fill_regions(self, description: Any, wanted: Mapping[Region, Array]) -> bool:
        """Reads just these parts of an array. False if it is no tensor of its own."""
        key = self._keys.get(description.get("key"))
        if key and self._read_regions:
            self._read_regions([(key, *both) for both in wanted.items()])
        return bool(key and self._read_regions)

    def find_class(self, named: Any, like: Any, fits: Callable[[Any], bool]) -> Any:
        """The class that a file names, among those that the program has defined."""
        module, name = named
        if like.__class__.__qualname__ == name and fits(like.__class__):
            return like.__class__
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type) and found.__qualname__ == name and fits(found):
            return found
        if name not in self._classes:  # It has moved, or is local to a function.
            self._classes[name] = self._classes_named(name)
        if not (found := list(filter(fits, self._classes[name]))):
            raise DoesNotFitError(
                f"has a {name} of {module} in the file, and no such class with the same "
                "fields is defined. Import it first"
            )
        found = [cls for cls in found if cls.__module__ == module] or found
        # The newest record serves as well as its twins, but enums are compared by identity.
        if found[1:] and issubclass(found[0], enum.Enum):
            raise DoesNotFitError(
                f"has a {name} in the file, and {len(found)} classes have that name. Define "
                "it once, outside any function"
            )
        return found[-1]

    def _classes_named(self, name: str) -> list[type]:
        def among(classes: Iterable[type]) -> list[type]:
            return [cls for cls in dict.fromkeys(classes) if cls.__qualname__ == name]

        if found := among(map(type, self.in_root)):
            return found
        if len(among(_all_classes())) > 1:
            gc.collect()  # A class outlives its last use until then.
        return among(_all_classes())


def class_name(value: Any) -> list[str]:
    return [value.__class__.__module__, value.__class__.__qualname__]


def _all_classes() -> Iterator[type]:
    pending: list[type] = [object]
    seen = set()
    for cls in pending:
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            if id(subclass) not in seen:
                seen.add(id(subclass))
                pending.append(subclass)
                yield subclass
