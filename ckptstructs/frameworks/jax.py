"""Keras variables on JAX. Arrays never change, so a load replaces them."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from ckptstructs.frameworks.backend import Action, Backend, Incoming
from ckptstructs.frameworks.variables import dtype_of, has_own_assign
from ckptstructs.graph.dtypes import Array, Spec

# On a CPU, JAX takes over memory that is aligned to this, and copies any other.
_ALIGNMENT = 64
_BYTES_WORTH_ALIGNING = 64 << 10

# What `device_put` ends in, without the checks that take four fifths of its time.
_put_directly = getattr(
    sys.modules.get("jax._src.interpreters.pxla"), "batched_device_put", None
)
_abstract = functools.lru_cache(maxsize=1024)(jax.core.ShapedArray)


# A sharding, and whether the array is committed to it. One that is not follows the others
# in a computation to their device.
_Place = tuple[Any, bool]


class _Jax(Backend):
    def read(self, variables: Sequence[Any]) -> list[Array]:
        values = [variable._value for variable in variables]
        # JAX keeps a host copy for as long as its array lives, so ask a short-lived twin.
        twins = {n: _twin(v) for n, v in enumerate(values) if not _is_in_host_memory(v)}
        for twin in twins.values():
            twin.copy_to_host_async()
        return [np.asarray(twins.get(n, value)) for n, value in enumerate(values)]

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        arrays = list(map(_aligned, specs))

        def assign() -> None:
            places = [_place_of(variable._value) for variable in variables]
            for variable, value in zip(variables, _put(arrays, places), strict=True):
                if has_own_assign(variable):
                    variable.assign(value)
                else:  # `assign` would undo a sharding set by hand.
                    variable._value = value

        return Incoming(arrays, assign)

    def keep(self, variables: Sequence[Any]) -> Action:
        others = [v for v in variables if not _is_on_cpus(v._value.sharding)]
        elsewhere = set(map(id, others))
        on_host = [(v, v._value) for v in variables if id(v) not in elsewhere]
        arrays, places = self.read(others), [_place_of(v._value) for v in others]

        def restore() -> None:
            for variable, value in on_host:
                variable._value = value
            for variable, array, place in zip(others, arrays, places, strict=True):
                [variable._value] = _put([array], [place])

        return restore

    def runs_own_code(self, variable: Any) -> bool:
        return has_own_assign(variable)


_JAX = _Jax()


def backend_for(variable: Any) -> Backend | None:
    value = variable._value
    is_usual = isinstance(value, jax.Array) and value.dtype == dtype_of(variable).numpy
    return _JAX if is_usual else None


def to_numpy(value: Any) -> tuple[str, Array]:
    """What sort of array it is, and its values. A random key is of its generator's sort."""
    sort = "jax"
    if _is_key(value):
        sort, value = (
            f"jax key {jax.random.key_impl(value)}",
            jax.random.key_data(value),
        )
    return sort, np.asarray(value if _is_in_host_memory(value) else _twin(value))


def from_numpy(sort: str, array: Array, like: Any) -> Any:
    """On the devices of `like`, if that is a JAX array that this one can be laid out as."""
    if isinstance(like, jax.Array) and _is_key(like):
        like = jax.random.key_data(like)
    if isinstance(like, jax.Array) and (
        like.shape == array.shape or len(like.devices()) == 1
    ):
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        [value] = _put([array], [_place_of(like)])
    else:
        value = jax.device_put(array)
    generator = sort.removeprefix("jax key ")
    return value if sort == "jax" else jax.random.wrap_key_data(value, impl=generator)


def _is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


@functools.lru_cache
def _is_on_cpus(sharding: Any) -> bool:
    return all(device.platform == "cpu" for device in sharding.device_set)


def _is_in_host_memory(value: Any) -> bool:
    """Whether NumPy can see all of it without a copy."""
    return bool(value.sharding.is_fully_replicated) and _is_on_cpus(value.sharding)


def _twin(value: Any) -> Any:
    shards = [shard.data for shard in value.addressable_shards]
    return jax.make_array_from_single_device_arrays(value.shape, value.sharding, shards)


def _place_of(value: Any) -> _Place:
    return value.sharding, value._committed


def _aligned(spec: Spec) -> Array:
    if (size := spec.size) < _BYTES_WORTH_ALIGNING:
        return spec.empty()
    memory = np.empty(size + _ALIGNMENT, "u1")
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(spec.dtype.numpy).reshape(spec.shape)


def _put(arrays: Sequence[Array], places: Sequence[_Place]) -> list[Any]:
    """JAX may keep the memory of `arrays`, so it must never be used again."""
    groups: dict[_Place, list[int]] = {}
    for index, place in enumerate(places):
        groups.setdefault(place, []).append(index)
    values: dict[int, Any] = {}
    for place, group in groups.items():
        values.update(
            zip(group, _put_at([arrays[n] for n in group], place), strict=True)
        )
    # Waiting bounds the memory in flight, and raises a failed transfer here.
    return [values[index].block_until_ready() for index in range(len(arrays))]


def _put_at(arrays: list[Array], place: _Place) -> Any:
    sharding, is_committed = place
    if len(sharding.device_set) > 1:
        # `device_put` would compare the values with those of every other process.
        return [
            jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
            for array in arrays
        ]
    [device] = sharding.device_set
    if _put_directly and type(sharding) is jax.sharding.SingleDeviceSharding:
        return [
            _put_directly(
                _abstract(a.shape, a.dtype), sharding, [a], [device], is_committed
            )
            for a in arrays
        ]
    if is_committed:
        return jax.device_put(arrays, sharding)
    with jax.default_device(device):
        return jax.device_put(arrays)
