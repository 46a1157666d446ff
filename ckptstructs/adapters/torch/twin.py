"""A torch module as one side of a port: its tensors, and running it."""

import contextlib
import importlib
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ckptstructs.adapters import nests
from ckptstructs.adapters.torch import kinds
from ckptstructs.adapters.torch.handlers import TENSORS
from ckptstructs.errors import ArgumentError
from ckptstructs.graph.dtypes import Array
from ckptstructs.live.leaves import dtype_name

_STATISTICS = ("running_mean", "running_var")


def on_host(tensor: Any) -> Array:
    """A copy, since the next operation may be in place. Narrow floats become float32."""
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    dtype = torch.float32 if is_narrow else tensor.dtype
    found: Array = tensor.detach().to("cpu", dtype, copy=True).numpy()
    return found


def tensors_in(nested: Any) -> list[tuple[str, Any]]:
    return nests.leaves(nested, lambda value: isinstance(value, torch.Tensor))


class TorchTwin:
    """The module, and the inputs to run it on.

    Attributes:
        tensors: Its `state_dict`, with a tied tensor under just its first key.
        duplicates: The other keys of those, each with the first.
        learned: The keys of its parameters and batch statistics.
    """

    def __init__(self, module: Any, inputs: Any) -> None:
        self.module, self._inputs = kinds.unwrapped(module), inputs
        if any(
            isinstance(part, torch.jit.ScriptModule) for part in self.module.modules()
        ):
            raise ArgumentError(
                "A port must see a module's calls, and TorchScript hides them."
            )
        self.tensors: dict[str, Any] = {}
        self.duplicates: dict[str, str] = {}
        self.key_of: dict[int, str] = {}
        for key, tensor in self.module.state_dict(keep_vars=True).items():
            if not (
                TENSORS.claims(tensor)
                and TENSORS.is_dense(tensor)
                and TENSORS.has_values(tensor)
            ):
                raise ArgumentError(
                    f"Cannot port {key}: it is not a plain tensor with values, as those of a "
                    "quantized, lazy or meta module are not."
                )
            if (first := self.key_of.setdefault(id(tensor), key)) == key:
                self.tensors[key] = tensor
            else:
                self.duplicates[key] = first
        self.learned = [
            key
            for key, tensor in self.tensors.items()
            if tensor.is_floating_point()
            and (isinstance(tensor, torch.nn.Parameter) or key.endswith(_STATISTICS))
        ]
        self.shapes = {key: tuple(tensor.shape) for key, tensor in self.tensors.items()}
        self._randomised: Collection[str] = ()
        self._tables = {
            id(inner.weight)
            for inner in self.module.modules()
            if isinstance(inner, torch.nn.Embedding)
        }

    def dtype_names(self) -> set[str]:
        return {dtype_name(self.tensors[key]) for key in self.learned}

    def is_float(self, key: str) -> bool:
        return bool(self.tensors[key].is_floating_point())

    def value(self, key: str) -> Array:
        return TENSORS.to_numpy(self.tensors[key])[1]

    def probe_value(self, key: str) -> Array:
        """What a tensor holds under `randomised`. It is drawn again, and not kept."""
        if key not in self._randomised:
            return on_host(self.tensors[key])
        drawn: Array = self._drawn(key).float().numpy()
        return drawn

    def _drawn(self, key: str) -> Any:
        """Values that keep a deep network's activations near 1, with none zero or alike."""
        tensor = self.tensors[key]
        generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
        values = torch.rand(tensor.shape, generator=generator).sub_(0.5)
        if sum(size > 1 for size in tensor.shape) > 1 and not key.endswith(_STATISTICS):
            inputs = 1 if id(tensor) in self._tables else tensor[0].numel()
            values.mul_((12 / inputs) ** 0.5)
        elif "bias" not in key.rpartition(".")[2] and not key.endswith("running_mean"):
            values.add_(1)  # A scale or a variance, for all that we know.
        return values.to(tensor.dtype)

    @contextlib.contextmanager
    def randomised(self, keys: Collection[str]) -> Iterator[None]:
        self._randomised = set(keys)
        with contextlib.ExitStack() as undo:
            for key in keys:
                tensor = self.tensors[key]
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = self._drawn(key).to(tensor.device)
            yield

    def assign(
        self, keys: Collection[str], values: Callable[[str], Array]
    ) -> Callable[[], object]:
        """Fills these tensors in place, and returns what undoes that."""
        with contextlib.ExitStack() as undo:
            for key in keys:
                undo.callback(TENSORS.snapshot(tensor := self.tensors[key]))
                TENSORS.fill(tensor, TENSORS.from_numpy("torch", values(key), None))
            return undo.pop_all().close

    @contextlib.contextmanager
    def inferring(self) -> Iterator[None]:
        """Puts the module in inference mode for a while, without calling an overridden `train`."""
        modes = {inner: inner.training for inner in self.module.modules()}
        try:
            for inner in modes:
                inner.training = False
            with torch.no_grad(), torch.random.fork_rng([]):
                yield
        finally:
            for inner, mode in modes.items():
                inner.training = mode

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Copies, since the module may change them in place."""
        device = next((tensor.device for tensor in self.tensors.values()), None)

        dtype = next((self.tensors[key].dtype for key in self.learned), None)

        def copied(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                is_float = value.dtype.kind == "f"
                return torch.tensor(
                    value.copy(), dtype=dtype if is_float else None, device=device
                )
            return value.clone() if isinstance(value, torch.Tensor) else value

        given = self._inputs
        if isinstance(given, Mapping):
            return [], {name: copied(value) for name, value in given.items()}
        return list(map(copied, given if isinstance(given, tuple) else [given])), {}

    def run(self) -> list[tuple[str, Array]]:
        given, named = self.arguments()
        with self.inferring():
            return [
                (key, on_host(t)) for key, t in tensors_in(self.module(*given, **named))
            ]

    def published(self) -> dict[str, Any]:
        """What `transformers` knows of the files of this module, as fields of a layout."""
        module = self.module
        if not kinds.is_of_transformers(module):
            return {}
        keys = [*self.tensors, *self.duplicates]
        aliases = {
            key: [_OLD_NORM.sub(_old_norm_name, key)]
            for key in keys
            if _OLD_NORM.search(key)
        }
        # An older version has no such function, and renames nothing.
        with contextlib.suppress(ImportError, AttributeError):
            revert = importlib.import_module(
                "transformers.core_model_loading"
            ).revert_weight_conversion
            marks = {
                key: torch.empty(
                    self.shapes[self.duplicates.get(key, key)], device="meta"
                )
                for key in keys
            }
            key_of = {id(mark): key for key, mark in marks.items()}
            for name, mark in revert(module, dict(marks)).items():
                if key_of.get(id(mark), name) != name:
                    aliases.setdefault(key_of[id(mark)], []).append(name)
        passing = {name for name, _ in module.named_buffers()}.difference(keys)
        ignored = {*(module._keys_to_ignore_on_load_unexpected or ())}
        ignored |= {re.escape(".".join(name.split(".")[-2:])) + "$" for name in passing}
        return {
            "aliases": aliases,
            "prefix": module.base_model_prefix,
            "ignored": sorted(ignored),
        }


# The files of the first BERT have TensorFlow's names.
_OLD_NORM = re.compile(r"(?<=LayerNorm\.)(weight|bias)$")


def _old_norm_name(match: re.Match[str]) -> str:
    return "gamma" if match[1] == "weight" else "beta"
