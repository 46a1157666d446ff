"""Tensors that are more than one dense array, as their parts and back again."""

from typing import Any

import torch

from ckptstructs.adapters.torch.kinds import is_distributed, is_strided
from ckptstructs.live.descriptions import Decoder, class_name
from ckptstructs.live.handlers import DoesNotFitError, UnsavableError

_BY_ROWS, _BY_COLUMNS = ("sparse_csr", "sparse_bsr"), ("sparse_csc", "sparse_bsc")
# The other types pack several codes into a byte, and torch cannot make them from those.
_CODES = (torch.qint8, torch.quint8, torch.qint32)


def split(tensor: Any) -> tuple[str, dict[str, Any]]:
    """A tensor's kind, and the values and dense tensors that it is made of."""
    layout, shape = str(tensor.layout).removeprefix("torch."), list(tensor.size())
    if hasattr(tensor, "__tensor_flatten__") and not is_distributed(tensor):
        inner = {n: getattr(tensor, n) for n in tensor.__tensor_flatten__()[0]}
        return "wrapper", {"class": class_name(tensor), "shape": shape, "inner": inner}
    if is_strided(tensor) and type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        values = tensor.detach().as_subclass(torch.Tensor)
        return "subclass", {
            "class": class_name(tensor),
            "values": values,
            "attributes": vars(tensor),
        }
    tensor = tensor.detach()
    if layout == "sparse_coo":
        indices, values = [tensor._indices()], tensor._values()
    elif layout in _BY_ROWS:
        indices, values = [tensor.crow_indices(), tensor.col_indices()], tensor.values()
    elif layout in _BY_COLUMNS:
        indices, values = [tensor.ccol_indices(), tensor.row_indices()], tensor.values()
    elif tensor.dtype in _CODES:
        return "quantized", {"codes": tensor.int_repr(), "scaling": _scaling(tensor)}
    else:
        raise UnsavableError(
            f"only pickling could save this {type(tensor).__name__} of {tensor.dtype}"
        )
    parts = {"indices": indices, "values": values, "shape": shape}
    return layout, parts | {"is_coalesced": tensor.is_sparse and tensor.is_coalesced()}


def _scaling(tensor: Any) -> list[Any]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return [tensor.q_scale(), tensor.q_zero_point()]
    return [
        tensor.q_per_channel_scales(),
        tensor.q_per_channel_zero_points(),
        tensor.q_per_channel_axis(),
    ]


def joined(kind: str, parts: dict[str, Any], like: Any, decoder: Decoder) -> Any:
    """Undoes `split`."""
    if kind == "wrapper":
        return _wrapper(parts, like)
    if kind == "subclass":
        cls = decoder.find_class(
            parts["class"], like, lambda c: issubclass(c, torch.Tensor)
        )
        tensor = parts["values"].as_subclass(cls)
        vars(tensor).update(parts["attributes"])
        return tensor
    if kind == "quantized":
        if len(parts["scaling"]) == 2:
            return torch._make_per_tensor_quantized_tensor(
                parts["codes"], *parts["scaling"]
            )
        return torch._make_per_channel_quantized_tensor(
            parts["codes"], *parts["scaling"]
        )
    arguments = (*parts["indices"], parts["values"], parts["shape"])
    if kind == "sparse_coo":
        return torch.sparse_coo_tensor(
            *arguments, check_invariants=True, is_coalesced=parts["is_coalesced"]
        )
    layout = getattr(torch, kind)
    return torch.sparse_compressed_tensor(
        *arguments, layout=layout, check_invariants=True
    )


def _wrapper(parts: dict[str, Any], like: Any) -> Any:
    """What such a subclass has besides its tensors is config, and the root's own."""
    name, shape = parts["class"][1], tuple(parts["shape"])
    if class_name(like)[1] != name or tuple(like.shape) != shape:
        raise DoesNotFitError(f"has a {name} of {shape} in the file, and none here")
    context = like.__tensor_flatten__()[1]
    return type(like).__tensor_unflatten__(
        parts["inner"], context, like.size(), like.stride()
    )
