"""Starts the data of Keras 3's `fit` at a batch, without reading those before it.

That works for arrays and a `PyDataset`, where Keras works out their order from the number of
the epoch. Keras's own code still gives the order: it runs on a copy of its adapter, for which
the first batches are blank.
"""

import copy
import importlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

from ckptstructs.adapters.keras import active

_SECONDS_BETWEEN_LOOKS = 0.002


def can_skip(data: Any) -> bool:
    """Whether the `EpochIterator` `data` can start at a batch without reading the others."""
    adapter = data.data_adapter
    if not (hasattr(adapter, "_epoch") and data.num_batches):
        return False
    if type(adapter).__name__ == "PyDatasetAdapter":
        return not (adapter.enqueuer and data.steps_per_epoch)
    if type(adapter).__name__ != "ArrayDataAdapter":
        return False
    return active.backend() != "tensorflow" or _gather_of(data) is not None


def iterator(data: Any, epoch: int, count: int) -> Iterator[Any]:
    """The iterator that `data` made when its adapter was at `epoch`, after `count` batches."""
    adapter, twin = data.data_adapter, copy.copy(data.data_adapter)
    twin._epoch = epoch
    if hasattr(adapter, "py_dataset"):
        twin.enqueuer, twin.py_dataset = None, _BlankAtFirst(adapter.py_dataset, count)
        batches = twin._get_iterator()
        twin._get_iterator = lambda: itertools.islice(batches, count, None)
    elif active.backend() == "tensorflow":
        gather = _gather_of(data)
        rest = gather._input_dataset.skip(count).map(gather._map_func._func, -1)
        rest = rest.with_options(data._distributed_dataset.options()).prefetch(-1)
        return cast(Iterator[Any], iter(rest))
    else:
        _skip_rows(twin, count)
    return _through(data, twin)


def _through(data: Any, adapter: Any) -> Iterator[Any]:
    """What `data` would make of another adapter."""
    twin = copy.copy(data)
    twin.data_adapter = adapter
    if active.backend() == "tensorflow":
        distribute = data._distribute_strategy.experimental_distribute_dataset
        twin._distributed_dataset = distribute(adapter.get_tf_dataset())
    return cast(Iterator[Any], iter(twin._get_iterator()))


class _BlankAtFirst:
    def __init__(self, dataset: Any, count: int) -> None:
        self._dataset, self._left = dataset, count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __getitem__(self, index: int) -> Any:
        self._left -= 1
        return {} if self._left >= 0 else self._dataset[index]


def _skip_rows(adapter: Any, count: int) -> None:
    batches_of, loader_of = adapter._get_iterator, adapter.get_torch_dataloader

    def batches(take_rows: Callable[..., Any], inputs: Any) -> Iterator[Any]:
        def take(*given: Any, **named: Any) -> Any:
            return take_rows(*given, **named) if is_there else None

        is_there, found = False, batches_of(take, inputs)
        for _ in itertools.islice(found, count):
            pass
        is_there = True
        yield from found

    def loader() -> Any:
        whole = loader_of()
        rest = itertools.islice(whole.batch_sampler, count, None)
        return type(whole)(
            whole.dataset, batch_sampler=rest, collate_fn=whole.collate_fn
        )

    adapter._get_iterator, adapter.get_torch_dataloader = batches, loader


def _gather_of(data: Any) -> Any:
    """On TensorFlow, the stage of the pipeline that takes rows by their numbers, if in reach."""
    stage = data._distributed_dataset
    if not isinstance(stage, importlib.import_module("tensorflow").data.Dataset):
        return None
    while stage is not None and not hasattr(stage, "_map_func"):
        stage = getattr(stage, "_input_dataset", None)
    return stage


class Workers:
    """Has the workers of a `PyDataset` pass over the first batches of the coming epoch.

    Keras's workers run late: an epoch begins with the batches that the last one left over.
    """

    def __init__(self, data: Any, count: int) -> None:
        self._data, self._count = data, count
        self._enqueuer = enqueuer = data.data_adapter.enqueuer
        while count and not enqueuer.ready_queue.empty():
            enqueuer.ready_queue.get()
            count -= 1

        def send() -> None:  # It is called once the order is known.
            del enqueuer._send_py_dataset
            enqueuer.indices = itertools.islice(enqueuer.indices, count, None)
            enqueuer._send_py_dataset()

        enqueuer._send_py_dataset = send

    def iterator(self) -> Iterator[Any]:
        """An iterator over the rest of the epoch, once Keras's workers have filled their queue."""
        adapter, enqueuer = self._data.data_adapter, self._enqueuer
        while enqueuer.run_thread.is_alive() and not enqueuer.future_queue.full():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        twin, left = copy.copy(adapter), max(adapter.num_batches - self._count, 0)
        twin._get_iterator = lambda: itertools.islice(adapter._get_iterator(), left)
        return _through(self._data, twin)
