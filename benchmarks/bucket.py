"""A bucket, beside a plain parallel transfer: `python benchmarks/bucket.py ENDPOINT [RATE]`.

ENDPOINT is an S3 server of your own on loopback, such as `127.0.0.1:8333` after

    AWS_ACCESS_KEY_ID=dummy AWS_SECRET_ACCESS_KEY=dummy weed server -s3 -ip 127.0.0.1

A proxy here adds 30 ms to each request. RATE, in Gbit/s, makes it as slow as such a network.
The peer moves the same bytes in objects of 16 MiB, eight at a time, with no checksum and no
commit.
"""

import asyncio
import concurrent.futures
import multiprocessing
import os
import pathlib
import socket
import sys
import tempfile
import time

import numpy as np
import s3fs
from turns import medians

import ckptstructs

DELAY = 0.030
STARTS = (b"GET /", b"PUT /", b"POST /", b"HEAD /", b"DELETE /")


def proxy(listener, endpoint, gigabits="inf"):
    free_at = 0.0

    async def pipe(source, target):
        nonlocal free_at
        while data := await source.read(1 << 20):
            if data.startswith(STARTS):
                await asyncio.sleep(DELAY)
            now = time.monotonic()
            free_at = max(free_at, now) + len(data) * 8e-9 / float(gigabits)
            if free_at > now:
                await asyncio.sleep(free_at - now)
            target.write(data)
            await target.drain()
        target.close()

    async def serve(reader, writer):
        other = await asyncio.open_connection(*endpoint.split(":"), limit=1 << 20)
        await asyncio.gather(
            pipe(reader, other[1]), pipe(other[0], writer), return_exceptions=True
        )

    async def main():
        await (
            await asyncio.start_server(serve, sock=listener, limit=1 << 20)
        ).serve_forever()

    asyncio.run(main())


def race():
    fs, pool = s3fs.S3FileSystem(), concurrent.futures.ThreadPoolExecutor(8)
    fs.makedirs("benchmark", exist_ok=True)
    rng = np.random.default_rng(0)
    tree = {str(n): rng.random((2048, 2048), "f4") for n in range(32)}

    def upload(name):
        fs.pipe_file(f"benchmark/plain/{name}", tree[name].tobytes())

    def fetch(name):
        return fs.cat_file(f"benchmark/plain/{name}", start=0, end=tree[name].nbytes)

    def download(name):
        tree[name] = np.frombuffer(fetch(name), "f4").reshape(2048, 2048)

    def download_through_files():
        """What a load must do at least, if it may change nothing until all has come."""

        def read(name):
            tree[name] = np.fromfile(folder / name, "f4").reshape(2048, 2048)

        with tempfile.TemporaryDirectory() as made:
            folder = pathlib.Path(made)
            list(pool.map(lambda n: (folder / n).write_bytes(fetch(n)), tree))
            list(pool.map(read, tree))

    saves = {
        "ours": lambda: ckptstructs.save_weights(tree, "s3://benchmark/ours/w"),
        "a plain upload": lambda: list(pool.map(upload, tree)),
    }
    loads = {
        "ours": lambda: ckptstructs.load_weights(tree, "s3://benchmark/ours/w"),
        "a plain download": lambda: list(pool.map(download, tree)),
        "one through temporary files": download_through_files,
    }
    for title, turns, rounds in (("Save", saves, 3), ("Load", loads, 5)):
        times = medians(turns, rounds)
        ours = times.pop("ours")
        ratios = (
            f"{ours / t:.2f} times {name} ({t:.2f} s)" for name, t in times.items()
        )
        print(f"{title} 512 MiB: {ours:.2f} s, {', '.join(ratios)}")


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.Process(
            target=proxy, args=(listener, *sys.argv[1:]), daemon=True
        ).start()
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{listener.getsockname()[1]}",
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy",
            AWS_EC2_METADATA_DISABLED="true",
        )
        race()
