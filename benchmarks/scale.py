"""The index of 1 TB on 256 hosts, without the data: `python benchmarks/scale.py`.

It runs the real code for one host's rows, for the chief's commit and for one host's reading,
on 2,000 tensors that are each cut among all hosts. The network's time is not in it.
"""

import time

from ckptstructs.distributed import teams
from ckptstructs.formats.bundle import index, slices
from ckptstructs.graph import dtypes

HOSTS, TENSORS, ROWS, COLUMNS = 256, 2000, 32, 16384
WHOLE, SIZE = (HOSTS * ROWS, COLUMNS), ROWS * COLUMNS * 4
KEYS = [
    f"backbone/blocks/{n}/attention/kernel/.ATTRIBUTES/VARIABLE_VALUE"
    for n in range(TENSORS)
]


def region(host):
    return (host * ROWS, (host + 1) * ROWS), (0, COLUMNS)


def message(host):
    dtype, part = dtypes.named("float32"), (region(host), WHOLE)
    written = (
        (key, dtype, (ROWS, COLUMNS), 8 * host, n * SIZE, SIZE, n, part)
        for n, key in enumerate(KEYS)
    )
    return teams.packed(index.rows(written))


def read(encoded):
    tensors, of_slices = index.entries(encoded)
    for key, entry in tensors.items():
        for _, extents in slices.overlapping(WHOLE, entry.slices, (region(7),)):
            index.entry(of_slices[slices.key_of(key, extents)])


def timed(title, work):
    start = time.perf_counter()
    result = work()
    taken = time.perf_counter() - start
    print(f"{title}: {taken:.2f} s")
    return result


print(f"{HOSTS * TENSORS * SIZE / 1e12:.2f} TB in {HOSTS * TENSORS:,} slices")
print(
    f"  in a message of {len(timed('A host encodes its rows', lambda: message(0))):,} bytes"
)
messages = [message(host) for host in range(HOSTS)]
encoded = timed(
    "The chief joins them", lambda: index.encode(1, map(teams.unpacked, messages))
)
print(f"  into an index of {len(encoded) / 1e6:.0f} MB")
timed("A host finds its slices", lambda: read(encoded))
