"""A bucket, beside a plain parallel transfer: `python benchmarks/bucket.py ENDPOINT`.

ENDPOINT is an S3 server of your own on loopback, such as `127.0.0.1:8333` after
`weed server -s3 -ip 127.0.0.1`. A proxy here adds 30 ms to each request. The peer moves the
same bytes in objects of 16 MiB, eight at a time, with no checksum and no commit.
"""

import asyncio
import concurrent.futures
import multiprocessing
import os
import socket
import sys

import numpy as np
import s3fs
from turns import medians

import ckptstructs

DELAY = 0.030
STARTS = (b"GET /", b"PUT /", b"POST /", b"HEAD /", b"DELETE /")


def proxy(listener, endpoint):
    async def pipe(source, target):
        while data := await source.read(1 << 20):
            if data.startswith(STARTS):
                await asyncio.sleep(DELAY)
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

    def download(name):
        data = fs.cat_file(f"benchmark/plain/{name}", start=0, end=tree[name].nbytes)
        tree[name] = np.frombuffer(data, "f4").reshape(2048, 2048)

    for title, ours, plain in (
        ("Save", ckptstructs.save_weights, upload),
        ("Load", ckptstructs.load_weights, download),
    ):
        turns = {
            "ours": lambda ours=ours: ours(tree, "s3://benchmark/ours/w"),
            "plain": lambda plain=plain: list(pool.map(plain, tree)),
        }
        times = medians(turns, 3)
        ratio = times["ours"] / times["plain"]
        print(
            f"{title} 512 MiB: {times['ours']:.2f} s, {ratio:.2f} times the plain transfer"
        )


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.Process(
            target=proxy, args=(listener, sys.argv[1]), daemon=True
        ).start()
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{listener.getsockname()[1]}",
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy",
            AWS_EC2_METADATA_DISABLED="true",
        )
        race()
