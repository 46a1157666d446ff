"""Puts off torch's random initializers until something reads what they would have drawn.

The code that makes a module sees the very numbers that it would see without this: a read, or a
draw that cannot wait, first has all earlier draws made, in their order.
"""

import re
import weakref
import zlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from ckptstructs.adapters.nests import leaves

_INITIALIZERS = re.compile(r"(kaiming_|xavier_)?(uniform|normal)_")
_OTHER_DRAWS = re.compile(
    r"rand|normal|uniform|bernoulli|nomial|poisson|dropout|gamma|dirichlet|gumbel|rrelu"
    r"|exponential|geometric|cauchy"
)
# They change a tensor by plain numbers alone, and so can wait behind a draw.
_EDITS = re.compile(r"(fill|zero|constant|add|sub|mul|div|clamp|erfinv)_")
_READ_NO_VALUES = re.compile(
    r"__(get|set|hash|len)__|size|dim|numel|nelement|stride|element_size|requires_grad_"
    r"|is_(floating_point|complex|contiguous)|(empty|zeros|ones|full)_like"
    r"|new_(empty|zeros|ones|full)|register_hook|_has_compatible_shallow_copy_type"
)
_MARKING_DRAWS = 1009
_MAY_GIVE_A_VIEW = {"detach", "__getitem__", "view", "to", "float", "cpu", "contiguous"}


class _Operation(NamedTuple):
    """An in-place operation that has been put off. It does not keep its tensor alive.

    Attributes:
        states: For a draw, those of torch's generator before and after it was put off.
    """

    storage: "weakref.ref[Any]"
    geometry: tuple[Any, ...]
    dtype: Any
    run: Callable[..., object]
    states: tuple[Any, Any] | None

    def replay(self, generator: Any) -> None:
        if (storage := self.storage()) is None:  # It still moves the generator on.
            tensor = torch.empty_strided(*self.geometry[1:], dtype=self.dtype)
        else:
            tensor = torch.empty(0, dtype=self.dtype, device="cpu")
            tensor.set_(storage, *self.geometry)
        self.run(tensor, **({"generator": generator} if self.states else {}))


def _storage(tensor: Any) -> Any:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return (
        tensor.untyped_storage()
        if is_plain and tensor.layout is torch.strided
        else None
    )


class Draws(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, it sees each torch call of this thread."""

    def __init__(self) -> None:
        super().__init__()
        self._log: list[_Operation] = []
        # For each state in which a draw that was put off left the generator, the one that
        # the real draw gives. `fork_rng` may go back to any of them.
        self._real: dict[bytes, Any] = {}
        # For each storage that lacks its values, what gives them.
        self._blank: weakref.WeakKeyDictionary[Any, Callable[[], object]] = (
            weakref.WeakKeyDictionary()
        )

    def watch(self, tensor: Any, fill: Callable[[], object] | None) -> None:
        """Has `fill` called before the tensor is read. None ends that."""
        with torch._C.DisableTorchFunction():
            self._blank.pop(storage := tensor.untyped_storage(), None)
        self._blank.update({storage: fill} if fill else {})

    def is_blank(self, tensor: Any) -> bool:
        """Whether all of its memory waits for draws."""
        storage = _storage(tensor)
        is_whole = storage is not None and storage.nbytes() == tensor.nbytes
        return is_whole and self._blank.get(storage) == self.replay_all

    def __torch_function__(
        self, function: Any, _: Any, given: Any = (), named: Any = None
    ) -> Any:
        named, name = named or {}, getattr(function, "__name__", "")
        if _READ_NO_VALUES.fullmatch(name):
            return function(*given, **named)
        tensors = [t for _, t in leaves([given, named], torch.is_tensor)]
        storages = [s for s in map(_storage, tensors) if s is not None]
        blank = [storage for storage in storages if storage in self._blank]
        is_of_torchs_generator = named.get("generator") is None
        if (
            len(tensors) == len(storages) == 1
            and tensors[0].is_cpu
            and tensors[0].numel()
        ):
            is_draw = is_of_torchs_generator and bool(_INITIALIZERS.fullmatch(name))
            is_ours = self._blank.get(storages[0]) == self.replay_all
            if (is_draw and (is_ours or not blank)) or (
                is_ours and _EDITS.fullmatch(name)
            ):
                self._put_off(function, tensors[0], given, named, is_draw=is_draw)
                return tensors[0]
        if blank and name in _MAY_GIVE_A_VIEW:
            result = function(*given, **named)
            if [_storage(result)] == blank:
                return result
        if is_of_torchs_generator and _OTHER_DRAWS.search(name):
            self.replay_all()
        for storage in blank:
            self._blank.get(storage, list)()
        return function(*given, **named)

    def _put_off(
        self, function: Any, tensor: Any, given: Any, named: Any, *, is_draw: bool
    ) -> None:
        # `torch.nn.init` passes its tensor by name.
        rest = given[1:]
        named = {k: v for k, v in named.items() if v is not tensor and k != "generator"}
        states = None
        if is_draw:
            before = torch.get_rng_state()
            # So that seeding it again shows. No real draw is likely to be of this size.
            torch.rand(_MARKING_DRAWS, device="cpu")
            states = before, torch.get_rng_state()
        self._log.append(
            _Operation(
                weakref.ref(storage := tensor.untyped_storage()),
                (tensor.storage_offset(), tensor.shape, tensor.stride()),
                tensor.dtype,
                lambda target, **more: function(target, *rest, **named, **more),
                states,
            )
        )
        self._blank[storage] = self.replay_all

    def replay_all(self) -> None:
        """Gives every tensor, and torch's generator, what it would have had by now."""
        log, self._log, generator = self._log, [], torch.Generator()
        for operation in log:
            if operation.states:
                generator.set_state(self._real_state(operation.states[0]))
            operation.replay(generator)
            if operation.states:
                self._real[operation.states[1].numpy().tobytes()] = (
                    generator.get_state()
                )
            if (storage := operation.storage()) is not None:
                self._blank.pop(storage, None)
        if self._real:
            torch.set_rng_state(self._real_state(torch.get_rng_state()))

    def _real_state(self, state: Any) -> Any:
        return self._real.get(state.numpy().tobytes(), state)

    def replay_for(self, wanted: Collection[Any], saved: Collection[Any]) -> None:
        """Initialises the `wanted` tensors, and leaves the others that are `saved` blank.

        Any that is not saved must get exactly its usual numbers, which takes all the draws.
        """
        own, known = ({id(_storage(t)) for t in some} for some in (wanted, saved))
        live = {id(s) for o in self._log if (s := o.storage()) is not None}
        if live - own - known:
            self.replay_all()
        for operation in self._log:
            if id(storage := operation.storage()) in own and storage is not None:
                seed = (
                    zlib.crc32(operation.states[0].numpy()) if operation.states else 0
                )
                operation.replay(torch.Generator().manual_seed(seed))
                self._blank.pop(storage, None)
        self._log = [o for o in self._log if id(o.storage()) not in own]
