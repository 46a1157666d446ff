"""The handlers of torch's tensors and other values. This does not import torch."""

import importlib
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

from ckptstructs.adapters.imported import is_instance
from ckptstructs.adapters.python.objects import Unsavable
from ckptstructs.adapters.python.structures import SEQUENCES
from ckptstructs.adapters.torch import devices, kinds
from ckptstructs.graph.dtypes import Array, Shape, Spec
from ckptstructs.graph.forms import Form
from ckptstructs.graph.nodes import Node
from ckptstructs.live.descriptions import Decoder, Encoder
from ckptstructs.live.handlers import OTHER_ARRAYS, WEIGHTS, At, Content, UnsavableError
from ckptstructs.live.leaves import Action, ArrayHandler, ArrayLeaf, Backend
from ckptstructs.live.slots import Members
from ckptstructs.live.states import state_node
from ckptstructs.live.structures import Value
from ckptstructs.live.walk import Walk

_QUANTIZED_CLASSES = (
    "__torch__.torch.classes.quantized.",
    "__torch__.torch.classes.rnn.",
)


def _adapter(name: str = "tensors") -> Any:
    return importlib.import_module(f"ckptstructs.adapters.torch.{name}")


class _Tensors(ArrayHandler):
    tags: tuple[str, ...] = ("torch", "torch parts")
    without_values = "it has no values yet, as it is lazy or on the meta device"

    def claims(self, value: Any) -> bool:
        return is_instance(value, "torch", "Tensor")

    def is_dense(self, array: Any) -> bool:
        torch = importlib.import_module("torch")
        is_usual = type(array) in (torch.Tensor, torch.nn.Parameter)
        return (is_usual or kinds.is_distributed(array)) and self.is_numbers(array)

    def is_numbers(self, array: Any) -> bool:
        """Whether a tensor of any class has dense numbers, which a load can fill but not make."""
        return kinds.is_strided(array) and super().is_dense(array)

    def shape(self, array: Any) -> Shape | None:
        return None if kinds.is_lazy(array) else tuple(array.shape)

    def has_values(self, array: Any) -> bool:
        return not (array.is_meta or kinds.is_lazy(array))

    def facts(self, array: Any) -> Mapping[str, Any]:
        where = {} if array.is_cpu else {"device": devices.name_of(array.device)}
        return {"requires_grad": array.requires_grad, **where}

    def is_distributed_array(self, array: Any) -> bool:
        return kinds.is_distributed(array)

    def sharded_like(self, like: Any, spec: Spec) -> Any:
        return (
            _adapter("dtensors").sharded_like(like, spec)
            if kinds.is_distributed(like)
            else None
        )

    def is_in_a_job(self) -> bool:
        return devices.is_in_a_job()

    def is_sharded(self, array: Any) -> bool:
        places = enumerate(array.placements) if kinds.is_distributed(array) else ()
        return any(
            array.device_mesh.size(n) > 1 for n, p in places if not p.is_replicate()
        )

    def _use(self, array: Any) -> str:
        return "torch trained" if kinds.is_trained(array) else "torch"

    def sort(self, array: Any) -> str:
        where = "" if array.is_cpu else f" on {devices.name_of(array.device)}"
        return self._use(array) + where

    def to_numpy(self, array: Any) -> tuple[str, Array]:
        if not self.has_values(array):
            raise UnsavableError(self.without_values)
        if not self.is_numbers(array) or kinds.is_distributed(array):
            raise UnsavableError(
                f"this {type(array).__name__} is no plain, dense tensor"
            )
        return self.sort(array), _adapter().to_numpy(array)

    def describe(self, value: Any, encoder: Encoder, at: At) -> Any:
        if self.is_dense(value) or not self.has_values(value):
            return super().describe(value, encoder, at)
        kind, parts = _adapter("parts").split(value)
        return {"type": "torch parts", "kind": kind, "of": encoder.encode(parts, at)}

    def restore(self, description: Any, like: Any, decoder: Decoder) -> Any:
        parts = decoder.decode(description["of"], None)
        try:
            made = _adapter("parts").joined(description["kind"], parts, like, decoder)
        except RuntimeError as error:
            raise ValueError(str(error)) from error
        return (
            made.to(like.device)
            if self.claims(like) and self.has_values(like)
            else made
        )

    def from_numpy(self, sort: str, values: Array, like: Any) -> Any:
        return _adapter().from_numpy(values, like, sort)

    def backend(self, leaf: ArrayLeaf) -> Backend:
        found: Backend = _adapter().backend_for(leaf)
        return found

    def memory(self, array: Any) -> Hashable:
        local = array._local_tensor if kinds.is_distributed(array) else array
        try:
            return str(local.device), local.untyped_storage().data_ptr() or id(array)
        except (RuntimeError, ValueError):  # It has no one memory to point at.
            return id(array)

    def overlap(self, one: Any, other: Any) -> bool:
        return not self.claims(other) or bool(_adapter().overlap(one, other))

    def can_fill(self, array: Any, holder: Any = None) -> bool:
        if not (self.is_dense(array) and self.has_values(array)):
            return False
        # The tensors of a `state_dict` are meant to be views of their module's.
        is_view_meant = kinds.metadata_of(holder) is not None
        return kinds.is_distributed(array) or bool(
            _adapter().can_fill(array, is_view_meant)
        )

    def snapshot(self, array: Any) -> Action:
        local = (array._local_tensor if kinds.is_distributed(array) else array).detach()
        return partial(self.fill, local, local.to("cpu", copy=True))

    def fill(self, array: Any, values: Any) -> None:
        array.detach().copy_(values.detach())

    def _must_stay(self, tensor: Any) -> bool:
        return self.is_tracked or kinds.is_trained(tensor)

    def content(self, value: Any, scan: Any) -> Content:
        if self._must_stay(value) or kinds.is_distributed(value):
            return Content(WEIGHTS if self.is_tracked else OTHER_ARRAYS, is_plain=False)
        return super().content(value, scan)

    def identity(self, value: Any, slot: Any) -> Hashable:
        return id(value) if slot is None or self._must_stay(value) else None

    def node(self, walk: Walk, value: Any, slot: Any) -> Node:
        if slot and not self._must_stay(value):
            return super().node(walk, value, slot)
        if not self.is_numbers(value):
            reason = f"outside a module, a trained {type(value).__name__} must be dense"
            return state_node(walk, Unsavable(reason))
        node = ArrayLeaf(value).node(walk)
        node.form = {"type": "array", "of": self.sort(value)} if slot else None
        return node


class _Parameters(_Tensors):
    is_tracked = True
    tags = ()

    def claims(self, value: Any) -> bool:
        return any(cls.__name__ == "Parameter" for cls in type(value).__mro__) and (
            super().claims(value)
        )

    def _use(self, array: Any) -> str:
        return "torch parameter" if array.requires_grad else "torch frozen parameter"


class _Sizes(type(SEQUENCES)):  # type: ignore[misc]
    def __init__(self) -> None:
        self.tags = ("Size",)

    def claims(self, value: Any) -> bool:
        return is_instance(value, "torch", "Size")

    def form(self, value: Any) -> dict[str, Any]:
        return {"type": "Size"}

    def new(self, form: Form, items: Members, like: Any, decoder: Decoder) -> Any:
        return importlib.import_module("torch").Size(size for _, size in items)


class _PackedWeights(Value):
    """Handles the C++ objects in which quantized recurrent layers keep their weights."""

    tags = ("torch packed",)

    def claims(self, value: Any) -> bool:
        return is_instance(value, "torch", "ScriptObject")

    def describe(self, value: Any, encoder: Encoder, at: At) -> Any:
        if not value._type().qualified_name().startswith(_QUANTIZED_CLASSES):
            return super().describe(value, encoder, at)
        state, name = value.__getstate__()
        return {"type": "torch packed", "kind": name, "of": encoder.encode(state, at)}

    def restore(self, description: Any, like: Any, decoder: Decoder) -> Any:
        if not description["kind"].startswith(_QUANTIZED_CLASSES):
            raise ValueError(f"{description['kind']} holds no quantized weights.")
        cls = importlib.import_module("torch").ScriptObject
        made = cls.__new__(cls)
        made.__setstate__(
            (decoder.decode(description["of"], None), description["kind"])
        )
        return made


TENSORS, PARAMETERS, SIZES = _Tensors(), _Parameters(), _Sizes()
HANDLERS = (TENSORS, PARAMETERS, _PackedWeights())
