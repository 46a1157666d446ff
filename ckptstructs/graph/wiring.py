"""How the layers of a Sequential or Functional model feed each other."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ckptstructs.graph.nodes import LayerNode


class Call(NamedTuple):
    """One use of a layer or an operation. A model lists each after those that feed it.

    Attributes:
        layer: None for an operation that is no layer.
        kind: The class of Keras that it is or extends, or "" for one of the user's own.
        detail: Its very class, with its activation or, for an input, its shape.
        sources: For each argument, the position of a call and which of its outputs.
        key: Its key, if it is in a dict of inputs.
        ends: An item for each model output that it gives: the dict key, or "".
        serial: Grows in the order in which the calls were made, if Keras tells that.
        settings: A digest of its plain config and arguments, to tell twins apart.
    """

    layer: LayerNode | None
    kind: str
    detail: str
    sources: tuple[tuple[int, int], ...] = ()
    key: str = ""
    ends: tuple[str, ...] = ()
    serial: int | None = None
    settings: str = ""

    @property
    def is_symmetric(self) -> bool:
        """Whether the order of its arguments is no part of the wiring."""
        return self.kind in _SYMMETRIC


def common_settings(config: Mapping[str, Any]) -> str:
    """Those that a stored config and a layer's attributes give alike, on any Keras."""
    values = (config.get(name) for name in _SETTINGS)
    return repr([list(v) if isinstance(v, list | tuple) else v for v in values])


_SETTINGS = ("strides", "pool_size", "dilation_rate", "padding", "go_backwards")
JOINING = {"Concatenate", "Append", "Dstack", "Hstack", "Stack", "Vstack"}
_SYMMETRIC = {"Add", "Average", "Maximum", "Minimum", "Multiply"}
