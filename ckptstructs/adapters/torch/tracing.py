"""Runs a torch module once, and records where it uses each weight.

A module that has weights and no modules is seen through hooks. What a module does with bare
weights, or with another's, is seen operation by operation. torch's attention and recurrent
layers are each one operation, so their parts are computed again here.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from ckptstructs.adapters.torch.twin import TorchTwin, on_host, tensors_in
from ckptstructs.layouts import recurrent, traces
from ckptstructs.layouts.steps import Source
from ckptstructs.layouts.traces import Operation, Trace, Use

_ROWS = 4


def trace(twin: TorchTwin) -> Trace:
    recorder = _Recorder(twin)
    given, named = twin.arguments()
    with twin.inferring(), contextlib.ExitStack() as hooks:
        for name, module in twin.module.named_modules():
            recorder.names[module] = name or "the module"
            hooks.enter_context(
                module.register_forward_pre_hook(recorder.enter, with_kwargs=True)
            )
            hooks.enter_context(
                module.register_forward_hook(recorder.leave, with_kwargs=True)
            )
        for position, (_, tensor) in enumerate(tensors_in([given, named])):
            recorder.note("the input", tensor)
            recorder.origins[tensor] = frozenset([position])
        with recorder:
            outputs = twin.module(*given, **named)
    recorder.trace.outputs = [(key, on_host(t)) for key, t in tensors_in(outputs)]
    return recorder.trace


class _Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, twin: TorchTwin) -> None:
        super().__init__()
        self.trace, self._key_of = Trace(), twin.key_of
        self.names: dict[Any, str] = {}
        self.origins = WeakTensorKeyDictionary()
        # The modules that are running, each with its first input as it came in.
        self._running: list[tuple[Any, Any]] = []
        # By id, what is computed from weights alone. Each is kept, so that its id is.
        self._of_weights = {
            id(tensor): (tensor, [key]) for key, tensor in twin.tensors.items()
        }
        self._last: tuple[Any, Use] | None = None
        self._is_busy = False

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def _own(self, module: Any) -> dict[str, str]:
        """The keys of a module's own tensors, if a hook sees all that it does with them."""
        is_whole = isinstance(module, nn.MultiheadAttention)
        if module._modules and not is_whole:
            return {}
        held = (
            *module.named_parameters(recurse=is_whole),
            *module.named_buffers(recurse=False),
        )
        return {
            n: self._key_of[id(t)]
            for n, t in held
            if id(t) in self._key_of and t.is_floating_point()
        }

    def note(self, label: str, tensor: Any) -> None:
        if tensor.layout is torch.strided and not (
            tensor.is_complex() or tensor.is_nested
        ):
            self.trace.operations.append(
                Operation(label, traces.fingerprint(on_host(tensor)))
            )

    def enter(self, module: Any, given: Any, named: Any) -> None:
        with self._unseen():
            found = tensors_in([given, named]) if self._own(module) else []
            self._running.append(
                (module, first := found[0][1].clone() if found else None)
            )
            self._pass_origin([t for _, t in found[:1]], [first] if found else [])

    def _pass_origin(self, inputs: list[Any], outputs: list[Any]) -> None:
        origin = frozenset[int]().union(*(self.origins.get(t, ()) for t in inputs))
        self.origins.update((tensor, origin) for tensor in outputs if origin)

    def leave(self, module: Any, given: Any, named: Any, result: Any) -> None:
        first = self._running.pop()[1]
        with self._unseen():
            if not (own := self._own(module)):
                return
            outputs = [tensor for _, tensor in tensors_in(result)]
            if isinstance(module, nn.MultiheadAttention):
                inputs = [
                    *given,
                    *(named[n] for n in ("query", "key", "value") if n in named),
                ]
                self._add_attention(module, own, inputs[:3], outputs[0])
            elif isinstance(module, nn.RNNBase):
                start = given[1] if given[1:] else named.get("hx")
                self._add_recurrent(
                    module, own, given[0] if given else named["input"], start
                )
            else:
                tensors = {role: Source((key,)) for role, key in own.items()}
                if isinstance(module, nn.RNNCellBase):
                    tensors = recurrent.sources(
                        own, is_gru=isinstance(module, nn.GRUCell)
                    )
                self._add(module, tensors, first, outputs)

    def _add(
        self,
        module: Any,
        tensors: dict[str, Source],
        first: Any,
        outputs: Any,
        part: str = "",
    ) -> None:
        plain = (bool, int, float, str, tuple)
        settings = {
            n: v
            for n, v in vars(module).items()
            if isinstance(v, plain) and n[0] != "_"
        }
        use = self._use(
            self.names[module] + part,
            type(module).__name__,
            tensors,
            first,
            outputs,
            settings,
        )
        self.trace.uses.append(use)

    def _use(
        self,
        name: str,
        kind: str,
        tensors: Any,
        first: Any,
        outputs: Any,
        settings: Any,
    ) -> Use:
        given = np.zeros(0) if first is None else on_host(first)
        rows = (
            given.reshape(-1, given.shape[-1])[:_ROWS].copy()
            if given.size and given.ndim
            else None
        )
        return Use(
            name,
            kind,
            tensors,
            traces.fingerprint(given),
            rows,
            tuple(map(on_host, outputs)),
            len(self.trace.operations),
            frozenset([len(self.trace.uses)]),
            settings,
            frozenset() if first is None else self.origins.get(first, frozenset()),
        )

    def _add_attention(
        self, module: Any, own: dict[str, str], inputs: Any, output: Any
    ) -> None:
        width = module.embed_dim
        for number, (letter, values) in enumerate(zip("qkv", inputs, strict=True)):
            start, stop = number * width, (number + 1) * width
            third, bias = (("slice", 0, start, stop),), module.in_proj_bias
            if "in_proj_weight" in own:
                weight = module.in_proj_weight[start:stop]
                tensors = {"weight": Source((own["in_proj_weight"],), third)}
            else:
                weight = getattr(module, f"{letter}_proj_weight")
                tensors = {"weight": Source((own[f"{letter}_proj_weight"],))}
            if bias is not None:
                tensors["bias"], bias = (
                    Source((own["in_proj_bias"],), third),
                    bias[start:stop],
                )
            self._add(
                module,
                tensors,
                values,
                [nn.functional.linear(values, weight, bias)],
                f" ({letter})",
            )
        last = {
            n.partition(".")[2]: Source((k,))
            for n, k in own.items()
            if n.startswith("out_proj.")
        }
        self._add(module, last, None, [output], ".out_proj")

    def _add_recurrent(
        self, module: Any, own: dict[str, str], values: Any, start: Any
    ) -> None:
        """Runs each layer and direction on its own, as Keras has them."""
        if isinstance(values, nn.utils.rnn.PackedSequence):
            values = nn.utils.rnn.pad_packed_sequence(values, module.batch_first)[0]
        time = int(module.batch_first and values.ndim == 3)
        directions = ["", "_reverse"][: 1 + module.bidirectional]
        for depth in range(0 if module.proj_size else module.num_layers):
            results = []
            for number, direction in enumerate(directions):
                end, row = f"_l{depth}{direction}", depth * len(directions) + number
                keys = {
                    role: own[role + end]
                    for role in recurrent.ROLES
                    if role + end in own
                }
                single = _one_layer(
                    module, {role: getattr(module, role + end) for role in keys}
                )
                states = [t[row : row + 1] for _, t in tensors_in(start)]
                first = tuple(states) if states[1:] else next(iter(states), None)
                steps = single(values.flip(time) if direction else values, first)[0]
                results.append(steps.flip(time) if direction else steps)
                tensors = recurrent.sources(keys, is_gru=module.mode == "GRU")
                self._add(
                    module,
                    tensors,
                    values,
                    [steps, steps.select(time, -1)],
                    f" ({end[1:]})",
                )
            values = torch.cat(results, -1)
            self.note(self.names[module], values)

    def __torch_function__(
        self, function: Any, _: Any, given: Any = (), named: Any = None
    ) -> Any:
        result = function(*given, **(named or {}))
        if not self._is_busy and (outputs := [t for _, t in tensors_in(result)]):
            inputs = [tensor for _, tensor in tensors_in([given, named])]
            self._note_operation(
                getattr(function, "__name__", "an operation"), inputs, outputs
            )
        return result

    def _note_operation(self, name: str, inputs: list[Any], outputs: list[Any]) -> None:
        self._pass_origin(inputs, outputs)
        keys = [key for t in inputs for key in self._of_weights.get(id(t), (t, ()))[1]]
        data = [tensor for tensor in inputs if id(tensor) not in self._of_weights]
        module = self._running[-1][0] if self._running else None
        is_leaf = module is not None and not module._modules
        label = f"{self.names[module]} ({_kind_of(module)})" if is_leaf else name
        if keys and not data:
            for tensor in outputs:
                self._of_weights.setdefault(id(tensor), (tensor, keys))
        if data or name != "__get__":
            self.trace.used.update(dict.fromkeys(keys))
        if data or not keys:
            self.note(label, outputs[0])
        if not keys or (
            module is not None and set(keys) <= set(self._own(module).values())
        ):
            return
        tensors = {key: Source((key,)) for key in keys}
        first = data[0] if data else None
        use = self._use(keys[0], name, tensors, first, outputs[:1], {})
        # As in `x @ w + b`.
        if self._last and any(tensor is self._last[0] for tensor in data):
            before = self._last[1]
            both = dataclasses.replace(
                use,
                tensors={**before.tensors, **tensors},
                claims=before.claims | use.claims,
                given=before.given,
                rows=before.rows,
            )
            self.trace.uses.append(both)
        self.trace.uses.append(use)
        self._last = outputs[0], use


def _kind_of(module: Any) -> str:
    """A module's class and, if it has no weights, its settings, such as a slope."""
    settings = (
        "" if module._parameters else module.extra_repr().replace("inplace=True", "")
    )
    return f"{type(module).__name__} {settings}".strip(", ")


def _one_layer(module: Any, tensors: dict[str, Any]) -> Any:
    cls, options = (
        getattr(nn, module.mode.partition("_")[0]),
        {"batch_first": module.batch_first},
    )
    if cls is nn.RNN:
        options["nonlinearity"] = module.nonlinearity
    weight = tensors["weight_ih"]
    single = cls(weight.shape[1], module.hidden_size, bias=module.bias, **options).to(
        weight
    )
    single.load_state_dict({f"{role}_l0": tensor for role, tensor in tensors.items()})
    return single
