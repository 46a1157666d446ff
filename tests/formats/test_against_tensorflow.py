"""TensorFlow reads all that we write, and we read all that it writes."""

import itertools
import struct

import cramjam
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptstructs import CheckpointManager, load_weights, save_weights
from ckptstructs.formats.bundle import commit, protos, serialized, table, wire
from ckptstructs.formats.bundle.writer import Tensor
from ckptstructs.formats.opening import opened
from ckptstructs.graph import dtypes
from tests.formats.bundles import index_of, read, rows_of, write, write_rows
from tests.optional import tf
from tests.support import RNG

pytestmark = pytest.mark.stack
types = pytest.importorskip("tensorflow.core.framework.types_pb2")
# Each type that this TensorFlow has, but for resources and variants.
TYPES = [
    tf.as_dtype(number)
    for name, number in types.DataType.items()
    if not name.endswith(("_REF", "_INVALID", "_RESOURCE", "_VARIANT"))
]
every_type = pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: dtype.name)
SHAPES = [(), (0,), (1,), (3, 0, 2), (5, 7), (150, 130)]


def random_array(dtype, shape):
    """In TensorFlow's own NumPy type for `dtype`."""
    if dtype == tf.string:
        values = [
            RNG.bytes(RNG.integers(300))
            for _ in range(min(np.prod(shape, dtype=int), 99))
        ]
        return np.resize(np.array(values, object), shape)
    numbers = np.asarray(RNG.uniform(0, 2 if dtype.size == 1 else 100, shape))
    return numbers.astype(dtypes.named(dtype.name).numpy).view(dtype.as_numpy_dtype)


def contents(array):
    array = np.asarray(array, object if isinstance(array, bytes) else None)
    return array.shape, array.tolist() if array.dtype == object else array.tobytes()


def save(path, tensors, slices=None):
    names = [name for name, _ in tensors]
    tf.raw_ops.SaveV2(
        prefix=str(path),
        tensor_names=names,
        shape_and_slices=slices or [""] * len(names),
        tensors=[tensor for _, tensor in tensors],
    )


def restore(path, key, dtype, part=""):
    return tf.raw_ops.RestoreV2(
        prefix=str(path), tensor_names=[key], shape_and_slices=[part], dtypes=[dtype]
    )[0]


@every_type
def test_both_write_the_same(dtype, tmp_path):
    arrays = {f"é/{shape}": random_array(dtype, shape) for shape in SHAPES}
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    write(ours, arrays, dict.fromkeys(arrays, dtype.name))
    save(theirs, [(key, tf.constant(array, dtype)) for key, array in arrays.items()])

    found = read(theirs)
    assert {k: contents(a) for k, a in found.items()} == {
        k: contents(a) for k, a in arrays.items()
    }
    assert {a.dtype for a in found.values()} == {dtypes.named(dtype.name).numpy}
    assert rows_of(ours) == rows_of(theirs)
    assert tf.train.list_variables(str(ours)) == tf.train.list_variables(str(theirs))
    [our_data], [their_data] = (tmp_path.glob(f"{n}.data*") for n in ("ours", "theirs"))
    assert our_data.read_bytes() == their_data.read_bytes()


@every_type
@pytest.mark.parametrize("wait", [True, False])
def test_variables_of_every_type(dtype, wait, tmp_path):
    def root():
        arrays = [random_array(dtype, shape) for shape in SHAPES * 2]
        return [tf.Variable(tf.constant(a, dtype), trainable=False) for a in arrays]

    try:
        source, target = root(), root()
    except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError):
        pytest.skip("TensorFlow has no variables of this type")
    manager = CheckpointManager(source, tmp_path)
    for step in (1, 2):
        manager.save(step, wait=wait)
    manager.wait()
    load_weights(target, tmp_path)

    assert [contents(v.numpy()) for v in target] == [
        contents(v.numpy()) for v in source
    ]


@pytest.mark.parametrize(
    "dtype", [tf.string, tf.bfloat16, tf.float32, tf.bool, tf.int64]
)
@pytest.mark.parametrize("shape", SHAPES[:5])
def test_a_serialized_tensor(dtype, shape):
    array, ours = random_array(dtype, shape), dtypes.named(dtype.name)
    theirs = tf.io.serialize_tensor(tf.constant(array, dtype)).numpy()
    parsed = tf.io.parse_tensor(serialized.encode(array, ours), dtype)

    assert contents(serialized.decode(theirs, ours)) == contents(array)
    assert contents(parsed.numpy()) == contents(array)


def test_many_blocks_and_several_shards(path):
    arrays = {f"{'long' * 20}/{n}": np.float32(RNG.normal(size=2)) for n in range(6000)}
    arrays |= {name: RNG.normal(size=1_500_001) for name in "ab"}
    write(path, arrays)
    stock = tf.train.load_checkpoint(str(path))

    assert stock.get_variable_to_shape_map().keys() == arrays.keys()
    assert all(np.array_equal(stock.get_tensor(k), a) for k, a in arrays.items())


def cuts_of(size):
    inner = st.sets(st.integers(1, size - 1), max_size=2) if size > 1 else st.just(())
    return inner.map(
        lambda points: list(itertools.pairwise([0, *sorted(points), size]))
    )


@settings(max_examples=25)
@given(st.data())
def test_slices_in_several_files(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("slices")
    shape = (
        data.draw(st.sampled_from([2, 70, 9000])),
        *data.draw(st.lists(st.integers(1, 3), max_size=2)),
    )
    dtype = data.draw(st.sampled_from([tf.float32, tf.int64, tf.string]))
    whole, prefixes = random_array(dtype, shape), []
    for region in itertools.product(*(data.draw(cuts_of(size)) for size in shape)):
        extents = ":".join(
            "-" if (a, b) == (0, size) else f"{a},{b - a}"
            for (a, b), size in zip(region, shape, strict=True)
        )
        part = whole[tuple(slice(*axis) for axis in region)]
        prefixes.append(str(folder / str(len(prefixes))))
        described = f"{' '.join(map(str, shape))} {extents}"
        save(prefixes[-1], [("scope/é", tf.constant(part, dtype))], [described])
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=prefixes, destination_prefix=str(folder / "w")
    )

    assert {k: contents(a) for k, a in read(folder / "w").items()} == {
        "scope/é": contents(whole)
    }


@every_type
def test_tensorflow_reads_our_slices(dtype, path):
    whole, ours = random_array(dtype, (70, 3)), dtypes.named(dtype.name)
    regions = [((0, 65), (0, 3)), ((65, 70), (0, 1)), ((65, 70), (1, 3))]
    parts = [whole[tuple(slice(*axis) for axis in region)].copy() for region in regions]
    pieces = [
        Tensor("é", ours, part.view(ours.numpy), (region, whole.shape))
        for part, region in zip(parts, regions, strict=True)
    ]
    commit.write(path, [pieces], [part.nbytes for part in parts], {}, durable=False)

    assert contents(read(path)["é"]) == contents(whole)
    for part, region in zip(parts, regions, strict=True):
        extents = ":".join(f"{start},{end - start}" for start, end in region)
        found = restore(path, "é", dtype, f"70 3 {extents}")
        assert contents(found.numpy()) == contents(part)
    if dtype in (
        tf.float32,
        tf.bfloat16,
        tf.int8,
    ):  # It cannot join those of every type.
        assert contents(restore(path, "é", dtype).numpy()) == contents(whole)


def test_more_shards_than_are_held_open(tmp_path):
    prefixes = [str(tmp_path / f"part{number}") for number in range(300)]
    for number, prefix in enumerate(prefixes):
        save(prefix, [(str(number), tf.constant(number))])
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=prefixes, destination_prefix=str(tmp_path / "w")
    )

    assert read(tmp_path / "w") == {str(number): number for number in range(300)}


def test_variants(path):
    def holding(numbers):
        listed = tf.raw_ops.TensorListFromTensor(
            tensor=numbers, element_shape=tf.zeros(0, tf.int32)
        )
        return tf.Variable(listed, trainable=False)

    def numbers_in(listed):
        return (
            tf.raw_ops.TensorListStack(
                input_handle=listed, element_shape=-1, element_dtype=tf.float32
            )
            .numpy()
            .tolist()
        )

    key = "v/.ATTRIBUTES/VARIABLE_VALUE"
    theirs = tf.train.Checkpoint(v=holding([1.0, 2.0])).write(f"{path}-stock")
    target = {"v": holding([9.0])}
    load_weights(target, theirs)
    save_weights(target, path)

    assert numbers_in(target["v"]) == [1, 2]
    assert numbers_in(restore(path, key, tf.variant)) == [1, 2]


def test_a_file_from_a_big_endian_machine(path):
    numbers = np.array([1.5 + 2j, -3j], "complex64")
    lengths = wire.crc(struct.pack(">I", 2))
    text = struct.pack(">I", wire.masked(lengths)) + b"hi"
    swapped = numbers.byteswap().tobytes()
    write(path, {"numbers": numbers, "text": np.array(b"hi", object)})
    next(path.parent.glob("*.data*")).write_bytes(swapped + b"\x02" + text)
    rows = rows_of(path)
    for key, crc in {
        b"numbers": wire.crc(swapped),
        b"text": wire.crc(text, lengths),
    }.items():
        rows[key] += protos.Entry(crc32c=wire.masked(crc)).SerializeToString()
    rows[b""] += protos.Header(endianness=1).SerializeToString()
    write_rows(path, rows)

    found = read(path)
    assert found["numbers"].tolist() == numbers.tolist()
    assert restore(path, "numbers", tf.complex64).numpy().tolist() == numbers.tolist()
    assert found["text"] == b"hi"


def test_an_index_with_compressed_blocks(path, monkeypatch):
    append = table._append_block

    def append_compressed(file, rows):
        append(plain := bytearray(), rows)
        block = bytes(cramjam.snappy.compress_raw(bytes(plain[:-5]))) + b"\x01"
        handle = wire.varint(len(file)) + wire.varint(len(block) - 1)
        file += block + struct.pack("<I", wire.masked(wire.crc(block)))
        return handle

    arrays = {f"{'a' * 99}{number}": np.array(number) for number in range(50)}
    monkeypatch.setattr(table, "_append_block", append_compressed)
    write(path, arrays)

    assert index_of(path).stat().st_size < 99 * 50
    assert read(path) == arrays
    assert len(tf.train.list_variables(str(path))) == 50


def test_a_type_from_a_later_tensorflow_is_no_damage(path):
    write(path, {"new": np.ones(3, "uint8")})
    rows = rows_of(path)
    rows[b"new"] += protos.Entry(dtype=77).SerializeToString()
    write_rows(path, rows)

    with opened(path) as file:
        file.check(["new"])
        assert file.tensors["new"].dtype.name == "type 77"
