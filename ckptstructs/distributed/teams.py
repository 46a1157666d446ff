"""How the processes of one job agree, over the key-value service that their engine has.

A *rendezvous* is one collective call. In each of its meetings, every process sends a value to the
chief, which decides on an answer for all. A process that raises sends that in place of its
next value, so all raise. One that is killed stops its heartbeat, and the others give up.
Nothing here uses the accelerators' collectives, so a rendezvous can go on in the background.
"""

import base64
import contextlib
import itertools
import json
import math
import os
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any, Protocol

from ckptstructs.errors import (
    CheckpointError,
    CorruptCheckpointError,
    ReplacedError,
    shortened,
    warn,
)

# How long to wait for a process to begin a call, and for a sign of life after that.
_ARRIVAL_SECONDS, _SILENCE_SECONDS = 300.0, 60.0
_PATIENCE_SECONDS, _BEAT_SECONDS = 10.0, 1.0
# The others act on these as if they had raised them themselves.
_SHARED_ERRORS = {c.__name__: c for c in (CorruptCheckpointError, ReplacedError)}

Decide = Callable[[list[Any]], Any]


class KeyValueStore(Protocol):
    """Text by key, which all processes of a job see."""

    def put(self, key: str, text: str) -> None:
        """The key must be new."""

    def get(self, key: str, seconds: float) -> str | None:
        """The text under a key, or None if the key is not there in time."""

    def delete(self, key: str) -> None: ...

    def claim(self, key: str, text: str) -> str:
        """The text of whichever process came first. It waits for none."""


class Rendezvous:
    """Where the processes of one call wait for each other, as a context manager.

    This base class is for a process on its own.
    """

    rank, size = 0, 1

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def meet(self, own: Any = None, decide: Decide = lambda _: None) -> Any:
        """Returns what the chief's `decide` makes of all values, in the order of rank.

        Values and answers are JSON, or bytes. A tuple may arrive as a list.
        """
        return decide([own])

    def tell(self, answer: Any) -> Any:
        """Returns the chief's `answer`."""
        return self.meet(decide=lambda _: answer)

    def __enter__(self) -> "Rendezvous":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        pass


ALONE = Rendezvous()


class Team:
    """The processes of a job. All must start their rendezvous in the same order."""

    def __init__(
        self, kv_store: KeyValueStore, rank: int, size: int, name: str = ""
    ) -> None:
        self.kv_store, self.rank, self.size = kv_store, rank, size
        self._name, self._numbers = f"ckptstructs{name}", itertools.count()
        self._job: str | None = None
        self._spent: list[str] = []

    @property
    def job(self) -> str:
        """An id that all processes of this job share. Asking waits for nobody."""
        self._job = self._job or self.kv_store.claim(
            f"{self._name}/job", os.urandom(8).hex()
        )
        return self._job

    def rendezvous(self) -> Rendezvous:
        return _Rendezvous(self, f"{self._name}/{next(self._numbers)}", [])

    def vote(self, own: Any, decide: Decide) -> Any:
        """Holds one meeting. It clears up after the one before, so a long run leaves no litter."""
        name = f"{self._name}/{next(self._numbers)}"
        return _Rendezvous(self, name, self._spent).meet(own, decide)


class _Rendezvous(Rendezvous):
    def __init__(self, team: Team, name: str, spent: list[str]) -> None:
        """`spent` are the keys of answers, which all have read once they meet again."""
        self.rank, self.size, self._kv_store = team.rank, team.size, team.kv_store
        self._name, self._spent, self._round = name, spent, 0
        self._is_over, self._ended = False, threading.Event()
        self._tells_at = math.inf  # When to say who has not come.

    def __enter__(self) -> Rendezvous:
        self._ended = threading.Event()
        if not self._round:
            self._tells_at = time.monotonic() + _PATIENCE_SECONDS
        with contextlib.suppress(RuntimeError):  # Python is exiting.
            threading.Thread(target=self._beat, args=[self._ended], daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._ended.set()
        if error and not self._is_over:
            kind, text = type(error).__name__, str(error)
            self._pass_on({"failed": [self.rank, kind, text]})

    def meet(self, own: Any = None, decide: Decide = lambda _: None) -> Any:
        if self.is_chief:
            answer = decide([own, *map(self._value_of, range(1, self.size))])
            while self._spent:
                self._kv_store.delete(self._spent.pop())
            self._spent.append(self._key(0))
            self._kv_store.put(self._key(0), packed({"value": answer}))
            self._round += 1
            return answer
        self._kv_store.put(self._key(self.rank), packed({"value": own}))
        try:
            return self._value_of(0)
        finally:
            self._round += 1

    def _key(self, rank: int) -> str:
        return f"{self._name}/{self._round}/from-{rank}"

    def _value_of(self, rank: int) -> Any:
        message = unpacked(self._waited_for(rank))
        if self.is_chief:
            self._kv_store.delete(self._key(rank))
        if "failed" not in message:
            return message["value"]
        if self.is_chief:
            self._pass_on(message)
        self._is_over = True
        rank, kind, text = message["failed"]
        raise _SHARED_ERRORS.get(kind, CheckpointError)(
            text
            if kind in _SHARED_ERRORS
            else f"Process {rank} failed with {kind}: {text}"
        )

    def _pass_on(self, failure: Any) -> None:
        with contextlib.suppress(Exception):  # The service may be what failed.
            self._kv_store.put(self._key(self.rank), packed(failure))

    def _waited_for(self, rank: int) -> str:
        given = float(os.environ.get("CKPTSTRUCTS_TIMEOUT") or 0)
        beat, heard = None, time.monotonic()
        try:
            while (text := self._kv_store.get(self._key(rank), _BEAT_SECONDS)) is None:
                latest = self._kv_store.get(
                    f"{self._name}/beat-{rank}", _BEAT_SECONDS / 10
                )
                if latest not in (None, beat):
                    beat, heard = latest, time.monotonic()
                if not self._round and time.monotonic() > self._tells_at:
                    self._tell_who_is_absent()
                usual = _SILENCE_SECONDS if beat or self._round else _ARRIVAL_SECONDS
                if time.monotonic() - heard > (given or usual):
                    raise TimeoutError(f"no sign of it for {given or usual:g} s")
        except Warning:
            raise
        except Exception as error:
            raise CheckpointError(
                f"Process {rank} has died, or does not make this call, which every "
                f"process must ({error}). Set CKPTSTRUCTS_TIMEOUT to wait longer."
            ) from error
        return text

    def _tell_who_is_absent(self) -> None:
        self._tells_at = math.inf
        absent = [
            str(rank)
            for rank in range(self.size)
            if rank != self.rank
            and not self._kv_store.get(f"{self._name}/beat-{rank}", _BEAT_SECONDS / 20)
        ]
        if absent:
            warn(
                f"Process {self.rank} has waited {_PATIENCE_SECONDS:g} s for process "
                f"{shortened(absent)} to make the same call. To save or restore in one "
                "process alone, pass collective=False."
            )

    def _beat(self, ended: threading.Event) -> None:
        key, count = f"{self._name}/beat-{self.rank}", 0
        with contextlib.suppress(Exception):  # The next meeting will tell.
            while not ended.wait(_BEAT_SECONDS):
                self._kv_store.delete(key)
                self._kv_store.put(key, str(count := time.monotonic_ns()))
            if count:
                self._kv_store.delete(key)


def packed(message: Any) -> str:
    text = json.dumps(message, default=lambda b: {"\0": base64.b64encode(b).decode()})
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def unpacked(text: str) -> Any:
    return json.loads(
        zlib.decompress(base64.b64decode(text)),
        object_hook=lambda d: base64.b64decode(d["\0"]) if "\0" in d else d,
    )
