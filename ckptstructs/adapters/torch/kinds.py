"""What kind of tensor or module something is. This does not import torch."""

import json
import sys
from collections import OrderedDict
from typing import Any

from ckptstructs.adapters.imported import is_instance
from ckptstructs.graph import torch_names

_WRAPPERS = {
    torch_names.PARALLEL: (
        "torch.nn",
        "parallel.DistributedDataParallel",
        "DataParallel",
    ),
    torch_names.COMPILED: ("torch._dynamo.eval_frame", "OptimizedModule"),
    torch_names.CHECKPOINTED: (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
    ),
}


def is_distributed(value: Any) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def is_lazy(tensor: Any) -> bool:
    return isinstance(
        tensor, sys.modules["torch"].nn.parameter.UninitializedTensorMixin
    )


def is_trained(tensor: Any) -> bool:
    """Whether an optimizer may hold it, so that it must stay the very object that it is."""
    return bool(tensor.requires_grad and tensor.is_leaf)


def is_strided(tensor: Any) -> bool:
    """Whether its memory is just its values, whatever else a subclass may add."""
    torch = sys.modules["torch"]
    if is_distributed(tensor):
        tensor = tensor._local_tensor
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


def is_module(attributes: dict[str, Any]) -> bool:
    return (
        "_non_persistent_buffers_set" in attributes and "_forward_hooks" in attributes
    )


def wrapping_edge(module: Any) -> str | None:
    """The name under which a wrapper such as DDP holds its module, or None for no wrapper."""
    for edge, classes in _WRAPPERS.items():
        if edge in module._modules and is_instance(module, *classes):
            return edge
    return None


def unwrapped(module: Any) -> Any:
    while edge := wrapping_edge(module):
        module = module._modules[edge]
    return module


def metadata_of(value: Any) -> Any:
    """The versions of the modules in a `state_dict`. None for anything else."""
    return vars(value).get("_metadata") if isinstance(value, OrderedDict) else None


def as_json(metadata: Any) -> Any:
    """A copy that a file can hold."""
    return json.loads(json.dumps(metadata, default=str))


def is_of_transformers(module: Any) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")
