"""Has Keras 3 make variables whose initializers wait until something reads their values.

Keras's own way, a `StatelessScope`, refuses a variable that is made of a value, as each
optimizer's are, and drops assignments. But every new variable asks this thread's stack of name
scopes for its path. So that stack gives it a subclass, until it has its values.
"""

import contextlib
import functools
import importlib
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ckptstructs.adapters.keras import active

_STACK, _INITIALIZER, _OWNER = "name_scope_stack", "_put_off", "_put_off_by"
# On TensorFlow, these methods of an optimizer ask just for a variable's key or device.
_READ_NO_VALUES = ("_var_key", "add_variable_from_reference")


def _of_keras(name: str) -> Any:
    return importlib.import_module(f"keras.src.backend.common.{name}")


def are_possible() -> bool:
    """Older versions of Keras 3 leave no way to it, and Flax NNX keeps values elsewhere."""
    if not (sys.modules.get("keras") and active.generation() == 3):
        return False
    stock = active.module().Variable
    has_a_seam = hasattr(stock, "_initialize_with_initializer")
    return has_a_seam and not hasattr(stock, "_value") and active.backend() in _BLANKS


class _Scopes(list[Any]):
    def __init__(self, scopes: Any, adopt: Callable[[Any], None]) -> None:
        super().__init__(scopes)
        self._adopt, self._stock = adopt, active.module().Variable

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1).f_back
        if caller and caller.f_code is self._stock.__init__.__code__:
            self._adopt(caller.f_locals["self"])
        return super().__iter__()


class KerasBlanks:
    """The variables that one `make` has made. `draws` sees the reads of torch's tensors."""

    def __init__(self, draws: Any) -> None:
        self._draws = draws if active.backend() == "torch" else None
        self._made: list[weakref.ref[Any]] = []
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def putting_off(self) -> Iterator[None]:
        state = _of_keras("global_state")
        usual = state.get_global_attribute(_STACK)
        state.set_global_attribute(_STACK, _Scopes(usual or (), self._adopt))
        try:
            yield
        finally:
            state.set_global_attribute(_STACK, usual)

    def _adopt(self, variable: Any) -> None:
        if type(variable) is active.module().Variable:
            variable.__class__ = _blank_class()
            vars(variable)[_OWNER] = self

    def sees_reads(self) -> bool:
        """Whether it will learn of it if this thread reads a variable's tensor."""
        return bool(self._draws) and threading.get_ident() == self._thread

    def note(self, variable: Any) -> None:
        self._made.append(reference := weakref.ref(variable))
        if self._draws:
            self._draws.watch(variable._value, lambda: fill(reference()))

    def forget(self, variable: Any) -> None:
        if self._draws and vars(variable).get("_value") is not None:
            self._draws.watch(variable._value, None)

    def waiting(self) -> list[Any]:
        return [v for reference in self._made if is_blank(v := reference())]

    def __deepcopy__(self, _: Any) -> "KerasBlanks":
        return self


def is_blank(variable: Any) -> bool:
    return _INITIALIZER in getattr(variable, "__dict__", ())


def release(variable: Any) -> Callable[[], object]:
    """Makes it an ordinary variable, to be assigned. Returns what would initialise it."""
    variable.__class__ = active.module().Variable
    vars(variable).pop(_OWNER).forget(variable)
    return functools.partial(
        _initialise, variable, vars(variable).pop(_INITIALIZER, None)
    )


def fill(variable: Any) -> None:
    if is_blank(variable):
        release(variable)()


def fill_all(variables: Iterable[Any]) -> None:
    for variable in variables if _blank_class.cache_info().currsize else ():
        fill(variable)


def _as_it_is_now(initializer: Any) -> Any:
    """An initializer that a later turn of the loop which made it does not change."""
    if not (isinstance(initializer, types.FunctionType) and initializer.__closure__):
        return initializer
    before = tuple(map(_copy_of, cells := initializer.__closure__))

    def initialise(*given: Any, **named: Any) -> Any:
        function = initializer
        if list(map(_content_id, cells)) != list(map(_content_id, before)):
            function = types.FunctionType(
                function.__code__,
                function.__globals__,
                None,
                function.__defaults__,
                before,
            )
            function.__kwdefaults__ = initializer.__kwdefaults__
        return function(*given, **named)

    return initialise


def _copy_of(cell: types.CellType) -> types.CellType:
    return types.CellType(cell.cell_contents) if _content_id(cell) else cell


def _content_id(cell: types.CellType) -> int | None:
    with contextlib.suppress(ValueError):  # It has no value yet.
        return id(cell.cell_contents)
    return None


def _initialise(variable: Any, initializer: Any) -> None:
    """A read may come from inside a trace."""
    if active.backend() == "jax":
        with sys.modules["jax"].core.eval_context():
            variable._initialize_with_initializer(initializer)
        return
    if active.backend() == "tensorflow":
        scope = sys.modules["tensorflow"].init_scope()
    else:
        scope = active.module().device(str(variable._value.device))
    with scope:
        values = initializer(variable._shape, dtype=variable._dtype)
        variable._direct_assign(variable._convert_to_tensor(values, variable._dtype))


def _of_tensorflow(variable: Any) -> bool:
    tf = sys.modules["tensorflow"]
    if tf.distribute.has_strategy() or not tf.executing_eagerly():
        return False
    from ckptstructs.adapters.tensorflow.arrays import blank

    if (tensor := blank(variable._dtype, variable._shape)) is not None:
        variable._initialize(tensor)
    return tensor is not None


def _of_jax(variable: Any) -> bool:
    jax = sys.modules["jax"]
    if jax.config.jax_default_device or not hasattr(variable, "_initialize_layout"):
        return False
    variable._initialize_layout()
    variable._value = jax.ShapeDtypeStruct(
        variable._shape,
        jax.dtypes.canonicalize_dtype(variable._dtype),
        sharding=getattr(variable._layout, "backend_layout", variable._layout),
    )
    return True


def _of_torch(variable: Any) -> bool:
    torch, keras = sys.modules["torch"], active.module()
    is_laid_out = (
        getattr(variable, "_layout", None) or keras.distribution.distribution()
    )
    if is_laid_out or not all(variable._shape):
        return False
    variable._initialize(keras.ops.empty(variable._shape, variable._dtype))
    return type(variable._value) is torch.nn.Parameter


# Each gives a variable memory that is not touched, or else returns false.
_BLANKS = {"tensorflow": _of_tensorflow, "jax": _of_jax, "torch": _of_torch}


@functools.cache
def _blank_class() -> type:
    keras, is_symbolic = active.module(), _of_keras("symbolic_scope").in_symbolic_scope

    class Variable(keras.Variable):  # type: ignore[misc, name-defined]
        is_assigned_as_usual = True

        def _initialize(self, value: Any) -> None:
            release(self)
            self._initialize(value)

        def _initialize_with_initializer(self, initializer: Any) -> None:
            owner = vars(self)[_OWNER]
            release(self)
            # An array that `Constant` holds may be written to, and costs no draws.
            is_given = bool(getattr(getattr(initializer, "value", None), "shape", ()))
            if is_given or not _BLANKS[active.backend()](self):
                self._initialize_with_initializer(initializer)
                return
            self.__class__ = Variable
            self.__dict__.update(
                {_INITIALIZER: _as_it_is_now(initializer), _OWNER: owner}
            )
            owner.note(self)

        @property
        def value(self) -> Any:
            if is_symbolic():  # Only its shape and type count.
                return self._maybe_autocast(keras.ops.zeros(self._shape, self._dtype))
            # torch's layers list each tensor as they are built.
            is_for_a_slot = sys._getframe(1).f_code.co_name in _READ_NO_VALUES
            if not (is_for_a_slot or vars(self)[_OWNER].sees_reads()):
                fill(self)
            return keras.Variable.value.fget(self)

        def _direct_assign(self, value: Any) -> None:
            release(self)
            self._direct_assign(value)

    def filled_first(name: str) -> Callable[..., Any]:
        def method(self: Any, *given: Any, **named: Any) -> Any:
            fill(self)
            return getattr(keras.Variable, name)(self, *given, **named)

        return method

    for name in ("numpy", "__array__", "__repr__", "__reduce_ex__"):
        setattr(Variable, name, filled_first(name))
    return Variable
