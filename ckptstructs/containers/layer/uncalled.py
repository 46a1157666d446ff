"""A layer that is never called, and only shows what it holds to Keras."""

from typing import TYPE_CHECKING, Any, NoReturn

from ckptstructs.adapters.keras import active
from ckptstructs.containers.layer import own_variables
from ckptstructs.containers.layer.autograph import untraced

if TYPE_CHECKING or active.generation() == 3:
    from ckptstructs.containers.layer.keras3.base import BaseLayer
else:
    from ckptstructs.containers.layer.keras2 import BaseLayer

# Keras's savers walk `dir()`, and would find the entries in these first, by position.
_POSITIONAL_VIEWS = frozenset({"layers", "metrics", "_metrics", "submodules"})


@untraced
class UncalledLayer(BaseLayer):
    """What containers and wrappers share, on either Keras."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        # Keras would take the arguments for a config, and trip over the key `cls`.
        return super().__new__(cls)

    def _own_state(self) -> own_variables.State:
        """The variables and tables that no sublayer will save, by path."""
        raise NotImplementedError

    def _contents(self) -> list[str]:
        """The keys, or paths, of all that is held."""
        raise NotImplementedError

    def save_own_variables(self, store: Any) -> None:
        own_variables.save(self._own_state(), self._contents(), store)

    def load_own_variables(self, store: Any) -> None:
        # After a failure Keras tries again by another path, and keeps the last outcome.
        earlier = self.__dict__.pop("_load_failure", None)
        if not own_variables.has_contents(store):
            if self._contents():
                raise ValueError(
                    earlier
                    or "This container is not in the file, or its entries do not fit "
                    "the file's. Call the model first, so that they are all built."
                )
            return
        try:
            own_variables.load(self._own_state(), self._contents(), store)
        except ValueError as error:
            self.__dict__["_load_failure"] = str(error)
            raise

    @property
    def built(self) -> bool:
        """Whether every layer inside is built. Keras 3 builds them if not."""
        return all(layer.built for layer in self._sublayers())

    @built.setter
    def built(self, _: bool) -> None:
        pass

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in _POSITIONAL_VIEWS]

    # Static, because Keras 2's exporter takes a method of a falsy object for unbound.
    @staticmethod
    def call(*args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A container is not callable: it only holds layers. "
            "Call its entries, or chain them in a keras.Sequential."
        )

    __call__ = call
