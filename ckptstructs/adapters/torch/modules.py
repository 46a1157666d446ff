"""What only a torch module's own methods can save. Importing this does not import torch."""

from typing import Any

from ckptstructs.adapters import held
from ckptstructs.adapters.python.states import Nested


def extra_state(module: Any) -> Nested | None:
    """What `state_dict` holds besides plain parameters and buffers, if anything."""

    def extras() -> dict[str, Any]:
        own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        return {
            name: value
            for name, value in module.state_dict(keep_vars=True).items()
            if not (
                id(value) in own and (held.is_plain_array(value) or _is_lazy(value))
            )
        }

    def put(state: dict[str, Any]) -> None:
        whole = module.state_dict()
        whole.update(state)
        module.load_state_dict(whole)

    return Nested(extras, put) if extras() else None


def _is_lazy(tensor: Any) -> bool:
    return type(tensor).__name__.startswith("Uninitialized")
