"""JAX's arrays, and Keras variables on JAX. Arrays never change, so a load replaces them."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from ckptstructs.adapters.keras.variables import dtype_of, has_own_assign
from ckptstructs.graph import casts, dtypes, regions
from ckptstructs.graph.dtypes import Array, Shape, Spec
from ckptstructs.graph.regions import Region
from ckptstructs.live.handlers import (
    DoesNotFitError,
)
from ckptstructs.live.leaves import (
    Action,
    ArrayLeaf,
    Backend,
    Incoming,
)
from ckptstructs.live.sharded import ShardedBackend, Share

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct)
_WEAK = "jax weak"
# On a CPU, JAX takes over memory that is aligned to this, and copies any other.
_ALIGNMENT = 64
# Smaller arrays share one allocation, which lasts as long as any of them does.
_SHARED_BELOW_BYTES = 16 << 10
# What `device_put` ends in, without the checks that take five sixths of its time.
_put_directly = getattr(
    sys.modules.get("jaxlib.xla_client"), "batched_device_put", None
)
_abstract = functools.lru_cache(maxsize=1024)(jax.core.ShapedArray)


# A sharding, and whether the array is committed to it. One that is not follows the others
# in a computation to their device.
_Devices = tuple[Any, bool]


def _watch(variables: Sequence[Any]) -> Callable[[], list[int]]:
    before = [variable._value for variable in variables]
    return lambda: [n for n, v in enumerate(variables) if v._value is not before[n]]


class _Jax(Backend):
    watch = staticmethod(_watch)

    def read(self, variables: Sequence[Any]) -> list[Array]:
        values = [variable._value for variable in variables]
        # JAX keeps a host copy for as long as its array lives, so ask a short-lived twin.
        twins = {
            n: _twin(v)
            for n, v in enumerate(values)
            if not _is_in_host_memory(v.sharding)
        }
        for twin in twins.values():
            twin.copy_to_host_async()
        return [np.asarray(twins.get(n, value)) for n, value in enumerate(values)]

    def receive(self, variables: Sequence[Any], specs: Sequence[Spec]) -> Incoming:
        arrays = _aligned(specs)

        def assign() -> None:
            targets = [_devices_of(variable._value) for variable in variables]
            for variable, value in zip(variables, _put(arrays, targets), strict=True):
                if has_own_assign(variable):
                    variable.assign(value)
                else:  # `assign` would undo a sharding set by hand.
                    variable._value = _weak_if_it_was(value, variable)

        return Incoming(arrays, assign)

    def snapshot(self, variables: Sequence[Any]) -> Action:
        on_host, others = [], []
        for variable in variables:
            if (
                _is_alone_on_cpus()
                or _is_placeholder(variable._value)
                or _is_on_cpus(variable._value.sharding)
            ):
                on_host.append((variable, variable._value))
            else:
                others.append(variable)
        arrays, targets = self.read(others), [_devices_of(v._value) for v in others]

        def restore() -> None:
            for variable, value in on_host:
                variable._value = value
            for variable, array, where in zip(others, arrays, targets, strict=True):
                [variable._value] = _put([array], [where])

        return restore

    def runs_own_code(self, variable: Any) -> bool:
        return has_own_assign(variable)


class _Global(ShardedBackend):
    watch = staticmethod(_watch)

    def share(self, variable: Any) -> Share:
        return _layout(sharding_of(variable._value), variable._value.shape)[0]

    def read_regions(self, variable: Any, wanted: Sequence[Region]) -> list[Array]:
        value = variable._value
        region_of = _layout(value.sharding, value.shape)[1]
        if value.is_fully_replicated:  # With one device, JAX cannot list its shards.
            held = dict.fromkeys(wanted, value.addressable_data(0))
        else:
            held = {region_of[s.device]: s.data for s in value.addressable_shards}
        return _JAX.read([ArrayLeaf(held[region]) for region in wanted])

    def receive_share(self, variable: Any) -> Incoming:
        sharding, shape = sharding_of(variable._value), variable._value.shape
        share, region_of = _layout(sharding, shape)
        dtype = dtype_of(variable)
        specs = [Spec(dtype, regions.shape_of(region)) for region in share]
        arrays = dict(zip(share, _aligned(specs), strict=True))

        def assign() -> None:
            # Devices that took over one and the same memory would each train in it.
            unused = dict(arrays)
            parts = [
                unused.pop(r) if r in unused else arrays[r].copy()
                for r in region_of.values()
            ]
            alone = functools.partial(
                jax.sharding.SingleDeviceSharding, memory_kind=sharding.memory_kind
            )
            value = jax.make_array_from_single_device_arrays(
                shape, sharding, _put(parts, [(alone(d), True) for d in region_of])
            )
            variable._value = _weak_if_it_was(value, variable)

        return Incoming(list(arrays.values()), assign)

    def snapshot(self, variables: Sequence[Any]) -> Action:
        # A placeholder's structure is given it back.
        return super().snapshot([v for v in variables if not _is_placeholder(v._value)])


@functools.lru_cache(maxsize=1024)
def _layout(sharding: Any, shape: Shape) -> tuple[Share, dict[Any, Region]]:
    """This process's share, and the region on each of its devices."""
    holders: dict[Region, set[int]] = {}
    region_of, own = {}, sharding.addressable_devices
    for device, index in sharding.devices_indices_map(shape).items():
        axes = zip(index, shape, strict=True)
        region = tuple(axis.indices(size)[:2] for axis, size in axes)
        holders.setdefault(region, set()).add(device.process_index)
        if device in own:
            region_of[device] = region
    held = sorted(set(region_of.values()))
    return {region: tuple(sorted(holders[region])) for region in held}, region_of


@functools.lru_cache(maxsize=1024)
def is_whole_everywhere(sharding: Any, shape: Shape) -> bool:
    share, everyone = _layout(sharding, shape)[0], jax.process_count()
    is_whole = sum(map(regions.count, share)) == math.prod(shape)
    return is_whole and all(len(holders) == everyone for holders in share.values())


_JAX, _GLOBAL = _Jax(), _Global()


def backend_for(variable: Any) -> Backend | None:
    value = variable._value
    dtype = dtypes.named(variable._dtype).numpy
    if not (isinstance(value, _ARRAYS) and value.dtype == dtype):
        return None
    is_here = _is_alone_on_cpus() or sharding_of(value).is_fully_addressable
    return _JAX if is_here else _GLOBAL


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def placeholder_like(like: Any, spec: Spec) -> Any:
    return jax.ShapeDtypeStruct(
        spec.shape, spec.dtype.numpy, sharding=sharding_of(like)
    )


def sharding_of(value: Any) -> Any:
    """The sharding of an array, or of a placeholder that names none or no devices."""
    return _devices_of(value)[0]


def _weak_if_it_was(value: Any, variable: Any) -> Any:
    """A weak array gives way to the other operand's type, as a Python number does."""
    if type(variable) is not ArrayLeaf:
        return value
    sort = str((variable.stored.form or {}).get("of"))
    is_weak = (
        sort == _WEAK if sort.startswith("jax") else sort_of(variable.array) == _WEAK
    )
    return _weakened(value) if is_weak else value


def sort_of(value: Any) -> str:
    return _WEAK if getattr(value, "weak_type", False) else "jax"


def _weakened(value: Any) -> Any:
    convert = jax.lax.convert_element_type_p.bind
    weak = convert(value, new_dtype=value.dtype, weak_type=True, sharding=None)
    # An operation's result is in the device's own memory.
    return (
        weak
        if weak.sharding == value.sharding
        else jax.device_put(weak, value.sharding)
    )


def to_numpy(value: Any) -> tuple[str, Array]:
    """What sort of array it is, and its values. A random key is of its generator's sort."""
    sort = sort_of(value)
    if _is_key(value):
        sort = f"jax key {jax.random.key_impl(value)}"
        value = jax.random.key_data(value)
    if not value.is_fully_addressable:
        return sort, _GLOBAL.read([ArrayLeaf(value)])[0]
    return sort, np.asarray(
        value if _is_in_host_memory(value.sharding) else _twin(value)
    )


def from_numpy(sort: str, array: Array, like: Any) -> Any:
    """Makes a JAX array.

    On the devices of `like`, if that is a JAX array that this one can be laid out as.
    """
    held = dtypes.named(jax.dtypes.canonicalize_dtype(array.dtype).name)
    if held.numpy != array.dtype and (reason := casts.objection(array, held)):
        raise DoesNotFitError(f"{reason}. Set jax_enable_x64")
    if isinstance(like, jax.Array) and _is_key(like):
        like = jax.random.key_data(like)
    if isinstance(like, _ARRAYS) and (
        like.shape == array.shape[: like.ndim if _is_key(like) else None]
        or len(sharding_of(like).device_set) == 1
    ):
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        [value] = _put([array], [_devices_of(like)])
    else:
        value = jax.device_put(array)
    if generator := sort.partition(" key ")[2]:
        return jax.random.wrap_key_data(value, impl=generator)
    return _weakened(value) if sort == _WEAK else value


def _is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


@functools.lru_cache
def _is_on_cpus(sharding: Any) -> bool:
    return all(device.platform == "cpu" for device in sharding.device_set)


@functools.cache
def _is_alone_on_cpus() -> bool:
    """Spares a question to each array. It cannot change once an array exists."""
    return bool(jax.process_count() == 1 and jax.default_backend() == "cpu")


@functools.lru_cache
def _is_in_host_memory(sharding: Any) -> bool:
    """Whether NumPy can see all of an array with this sharding, without a copy."""
    return bool(sharding.is_fully_replicated) and _is_on_cpus(sharding)


def _twin(value: Any) -> Any:
    shards = [shard.data for shard in value.addressable_shards]
    return jax.make_array_from_single_device_arrays(value.shape, value.sharding, shards)


def _devices_of(value: Any) -> _Devices:
    sharding = value.sharding
    if not _is_placeholder(value):
        return sharding, value._committed
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()
        sharding = None if mesh.empty else sharding.update(mesh=mesh)
    return (sharding, True) if sharding else (jax.device_put(0).sharding, False)


def _aligned(specs: Sequence[Spec]) -> list[Array]:
    sizes = [spec.size + -spec.size % _ALIGNMENT for spec in specs]
    shared = _aligned_bytes(sum(n for n in sizes if n < _SHARED_BELOW_BYTES))
    arrays, used = list[Array](), 0
    for spec, size in zip(specs, sizes, strict=True):
        if size < _SHARED_BELOW_BYTES:
            arrays.append(np.ndarray(spec.shape, spec.dtype.numpy, shared, used))
            used += size
        else:
            arrays.append(
                np.ndarray(spec.shape, spec.dtype.numpy, _aligned_bytes(size))
            )
    return arrays


def _aligned_bytes(size: int) -> Array:
    memory = np.empty(size + _ALIGNMENT, "u1")
    return memory[-memory.ctypes.data % _ALIGNMENT :]


def _put(arrays: Sequence[Array], targets: Sequence[_Devices]) -> list[Any]:
    """Puts arrays on their devices.

    JAX may keep the memory of `arrays`, so it must never be used again.
    """
    values: list[Any] = []
    for where, alike in itertools.groupby(targets):
        put = _put_at(arrays[len(values) : len(values) + len(list(alike))], where)
        if not _is_in_host_memory(where[0]):
            # Waiting bounds the memory in flight, and raises a failed transfer here.
            put = [value.block_until_ready() for value in put]
        values += put
    return values


def _put_at(arrays: Sequence[Array], where: _Devices) -> Any:
    sharding, is_committed = where
    if len(sharding.device_set) > 1:
        # `device_put` would compare the values with those of every other process.
        return [
            jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
            for array in arrays
        ]
    [device] = devices = list(sharding.device_set)
    is_usual = sharding.memory_kind == device.default_memory().kind
    if (
        _put_directly
        and is_usual
        and type(sharding) is jax.sharding.SingleDeviceSharding
    ):
        return [
            _put_directly(
                _abstract(a.shape, a.dtype), sharding, [a], devices, is_committed
            )
            for a in arrays
        ]
    if is_committed:
        return jax.device_put(arrays, sharding)
    with jax.default_device(device):
        return jax.device_put(arrays)
