"""The loop of a running `fit`, which no public name leads to.

Keras cannot start at a batch, and the order of its data hangs on objects that are local to
`fit`. They are found in its frame, and are stepped through the batches that an earlier
process trained on. Only those objects are changed, and they end with the call.
"""

import contextlib
import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

from ckptstructs.adapters.keras import active, indexed_data
from ckptstructs.adapters.keras.callback_lists import stack

Action = Callable[[], object]
_OF_THE_DATA = (
    "x",
    "y",
    "sample_weight",
    "class_weight",
    "batch_size",
    "shuffle",
    "validation_data",
)
_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end")


def _is_in_fit(listed: Callable[[], Any], frame: FrameType | None) -> bool:
    return listed() is not None and any(
        f.f_code.co_name == "fit" and f.f_locals.get("callbacks") is listed()
        for f in stack(frame)
    )


class Loop:
    """The loop of a `fit` whose data is out of reach. Its subclasses can reach the data.

    Attributes:
        callback_list: Keras's `CallbackList`, or None if that is out of reach too.
        validates: Whether `fit` has validation data.
        stride: How many batches each execution of the training function takes.
        given: The arguments of `fit` that say what it trains on.
    """

    can_skip = False
    # Whether a later `fit` on the same data may find it changed by this one.
    leaves_data_changed = False
    # Whether an epoch may go on reading where the last one stopped.
    reads_on = False

    def __init__(self, model: Any, listed: Any, names: dict[str, Any]) -> None:
        self._model, self.callback_list, self._has_frame = model, listed, bool(names)
        self.validates = names.get("validation_data") is not None
        self.initial_epoch: int = names.get("initial_epoch", 0)
        self.given = {name: names[name] for name in _OF_THE_DATA if name in names}
        stride: Any = getattr(model, "steps_per_execution", None)
        # Keras 2's is a variable, and one that is mirrored has no `int`.
        self.stride = int(stride.numpy() if hasattr(stride, "numpy") else stride or 1)

    def frame_test(self) -> Callable[[FrameType | None], bool]:
        """Tells whether a frame runs inside this `fit`, and keeps nothing of it alive."""
        if not self._has_frame:
            return lambda frame: True
        return partial(_is_in_fit, weakref.ref(self.callback_list))

    def pass_epochs(self, first: int, count: int) -> None:
        """Brings the data to where it is after `count` epochs. Call it before the first."""

    def pass_batches(self, count: int, logs: Any, poll: Action, then: Action) -> None:
        """Has the next epoch drop its first `count` batches, unseen by any callback.

        `poll` is called after each, and `then` after all. `logs` are those of the last.
        """

    def finish_epoch(self) -> None:
        """Ends the data's epoch, which `fit` does not if it stops at the very last batch."""

    def build_metrics(self) -> None:
        """Has the compiled metrics make their variables.

        On TensorFlow, they would get them only at the first batch.

        Call it from `then`.
        """

    def _resumed(
        self, steps: Iterator[Any], count: int, logs: Any, poll: Action, then: Action
    ) -> Iterator[Any]:
        last = self._pass(steps, count, poll)
        then()
        # `fit` fails on an epoch with no step, so it gets one that does nothing.
        with self._idle(logs):
            yield self._blank(last)
        yield from steps

    def _pass(self, steps: Iterator[Any], count: int, poll: Action) -> Any:
        """Takes the steps of so many batches, and returns the last."""
        last = None
        for last in itertools.islice(steps, -(-count // self.stride)):
            with contextlib.suppress(StopIteration):
                self._take(last)
            poll()
        return last

    @contextlib.contextmanager
    def _idle(self, logs: Any) -> Iterator[None]:
        model, listed = self._model, self.callback_list
        train, hooks = (
            model.train_function,
            {n: getattr(listed, n) for n in _BATCH_HOOKS},
        )

        def stand_in(*arguments: Any) -> Any:
            model.train_function = train
            return (logs, arguments[0]) if active.backend() == "jax" else logs

        model.train_function = stand_in
        vars(listed).update(dict.fromkeys(hooks, lambda *_: None))
        try:
            yield
        finally:
            model.train_function = train
            vars(listed).update(hooks)

    def _take(self, step: Any) -> None:
        """Reads the batches of one execution. Raises StopIteration if there is none."""
        raise NotImplementedError

    def _blank(self, step: Any) -> Any:
        """A step like this one, for which `fit` reads no data."""
        raise NotImplementedError


class _OfKeras3(Loop):
    can_skip = True

    def __init__(self, model: Any, listed: Any, names: dict[str, Any]) -> None:
        super().__init__(model, listed, names)
        data = self._data = names["epoch_iterator"]
        # The generator of an epoch's steps. Each ends in its batches, or their iterator.
        self._steps = next(n for n in _STEPS_OF_KERAS_3 if hasattr(data, n))
        self.reads_on = bool(data.steps_per_epoch) or data.num_batches is None
        has_arrays = type(data.data_adapter).__name__ == "ArrayDataAdapter"
        self.leaves_data_changed = isinstance(names.get("x"), Iterator) or not (
            has_arrays or self.reads_on
        )
        stacks = (
            "super_batch"
            in inspect.signature(data.data_adapter.get_jax_iterator).parameters
        )
        self._reads = 1 if stacks and active.backend() == "jax" else self.stride
        self._batch: Any = None

    def pass_epochs(self, first: int, count: int) -> None:
        data = self._data
        # On torch, a short last execution ends an epoch in another way than a full one.
        is_ragged = (
            active.backend() == "torch" and (data.num_batches or 0) % self.stride
        )
        # A `PyDataset`'s workers carry their last few batches over to the next epoch.
        adapter = data.data_adapter
        workers = getattr(data.data_adapter, "enqueuer", None)
        for left in reversed(range(count)):
            is_whole = self.reads_on or is_ragged or (workers and not left)
            if workers:
                adapter.enqueuer = workers if is_whole else None
            with getattr(data, "catch_stop_iteration", contextlib.nullcontext)():
                if is_whole:
                    for step in data.enumerate_epoch():
                        self._take(step)
                    continue
                # Each epoch has an iterator of its own. But some are made lazily, and
                # it is the making of one that moves a seeded shuffle on.
                for number, step in enumerate(getattr(data, self._steps)()):
                    if number == 0:
                        self._take(step)

    def pass_batches(self, count: int, logs: Any, poll: Action, then: Action) -> None:
        def resumed() -> Iterator[Any]:
            delattr(self._data, self._steps)
            return self._resumed(
                getattr(self._data, self._steps)(), count, logs, poll, then
            )

        setattr(self._data, self._steps, resumed)

    def finish_epoch(self) -> None:
        next(getattr(self._data, "_epoch_iterator", None) or iter(()), None)

    def build_metrics(self) -> None:
        strategy = getattr(self._model, "distribute_strategy", None)
        if strategy and (batch := self._some_batch()) is not None:
            with strategy.scope():
                batch = strategy.experimental_local_results(batch)[0]
                self._model._symbolic_build(data_batch=batch)

    def _some_batch(self) -> Any:
        return self._batch

    def _take(self, step: Any) -> None:
        if not isinstance(batches := step[-1], list):
            self._batch = next(batches)
            for _ in range(self._reads - 1):
                next(batches, None)

    def _blank(self, step: Any) -> Any:
        return (*(step or (0, 0, None))[:-1], itertools.repeat(None))


class _Indexed(_OfKeras3):
    """Keras 3's loop over data that can start at any batch.

    Its steps are taken without reading, and it then gets an iterator that is as far on.
    """

    def __init__(self, model: Any, listed: Any, names: dict[str, Any]) -> None:
        super().__init__(model, listed, names)
        self._adapter = self._data.data_adapter
        self._has_workers = bool(getattr(self._adapter, "enqueuer", None))
        # The adapter's epoch when the present iterator would first have been read.
        self._epoch = self._adapter._epoch

    def pass_epochs(self, first: int, count: int) -> None:
        data, adapter = self._data, self._adapter
        for left in reversed(range(count)):
            with contextlib.ExitStack() as undo:
                workers = None
                if self._has_workers and left:
                    undo.callback(setattr, adapter, "enqueuer", adapter.enqueuer)
                    adapter.enqueuer = None
                elif self._has_workers:
                    workers = indexed_data.Workers(data, adapter.num_batches)
                for number, _ in enumerate(data._enumerate_iterator()):
                    if workers and not number:
                        workers.iterator()
                    self._note_step()
        if count and data.steps_per_epoch:
            self._catch_up()

    def _note_step(self) -> None:
        data = self._data
        if data._steps_seen == self.stride:
            self._epoch = self._adapter._epoch
        if active.backend() == "torch" and data._steps_seen > (
            data._num_batches or math.inf
        ):
            # There, reading a short last execution ends the data's epoch once more.
            with data.catch_stop_iteration():
                raise StopIteration

    def _catch_up(self) -> None:
        data = self._data
        if data._current_iterator is not None and data._steps_seen:
            rest = indexed_data.iterator(data, self._epoch, data._steps_seen)
            data._current_iterator = rest

    def _pass(self, steps: Iterator[Any], count: int, poll: Action) -> Any:
        workers = self._has_workers and indexed_data.Workers(self._data, count)
        last = None
        for last in itertools.islice(steps, -(-count // self.stride)):  # noqa: B007
            self._note_step()
        if workers and self._data._current_iterator is not None:
            self._data._current_iterator = workers.iterator()
        else:
            self._catch_up()
        return last

    def _some_batch(self) -> Any:
        """The next batch, if there is any, since that is read anyway."""
        seen = min(self._data._steps_seen, (self._adapter.num_batches or math.inf) - 1)
        return next(indexed_data.iterator(self._data, self._epoch, int(seen)))


class _OfKeras2(Loop):
    can_skip = True

    def __init__(self, model: Any, listed: Any, names: dict[str, Any]) -> None:
        super().__init__(model, listed, names)
        data = self._data = names["data_handler"]
        self.reads_on = not data._adapter.should_recreate_iterator()
        self.leaves_data_changed = (
            isinstance(names.get("x"), Iterator) or not self.reads_on
        )
        self._iterator: Any = None
        self._epochs = self._noting_iterator(data.enumerate_epochs())
        data.enumerate_epochs = lambda: self._epochs

    def _noting_iterator(self, epochs: Iterator[Any]) -> Iterator[Any]:
        for epoch, self._iterator in epochs:
            yield epoch, self._iterator

    def pass_epochs(self, first: int, count: int) -> None:
        data = self._data
        data._initial_epoch = first
        for _ in itertools.islice(self._epochs, count):
            is_whole = self.reads_on or data.inferred_steps is None
            with data.catch_stop_iteration():
                for step in data.steps() if is_whole else ():
                    self._take(step)

    def pass_batches(self, count: int, logs: Any, poll: Action, then: Action) -> None:
        def resumed() -> Iterator[Any]:
            del self._data.steps
            return self._resumed(self._data.steps(), count, logs, poll, then)

        self._data.steps = resumed

    def build_metrics(self) -> None:
        self._model.train_function.get_concrete_function(self._iterator)

    def _take(self, step: Any) -> None:
        for _ in range(self._data.step_increment + 1):
            next(self._iterator)

    def _blank(self, step: Any) -> Any:
        return step or 0


_STEPS_OF_KERAS_3 = ("_enumerate_iterator", "enumerate_epoch")


def of_caller(model: Any, listed: Any) -> Loop:
    """The loop of the `fit` that is beginning, with these callbacks."""
    for frame in stack(inspect.currentframe()) if listed else ():
        if frame.f_code.co_name == "fit" and frame.f_locals.get("callbacks") is listed:
            names = dict(frame.f_locals)
            if any(hasattr(names.get("epoch_iterator"), n) for n in _STEPS_OF_KERAS_3):
                is_indexed = indexed_data.can_skip(names["epoch_iterator"])
                return (_Indexed if is_indexed else _OfKeras3)(model, listed, names)
            if type(names.get("data_handler")).__name__ == "DataHandler":
                return _OfKeras2(model, listed, names)
            return Loop(model, listed, names)
    return Loop(model, listed, {})
