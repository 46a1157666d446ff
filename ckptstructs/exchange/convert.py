"""Copies a file of weights, or a part of it, into another format or store."""

from collections.abc import Sequence

from ckptstructs.exchange import copying
from ckptstructs.formats.opening import opened
from ckptstructs.formats.run_choice import Step
from ckptstructs.storage.places import PathLike


def convert(
    source: PathLike,
    destination: PathLike,
    subtree: str | None,
    skip: Sequence[str],
    step: Step = None,
) -> copying.Copied:
    with opened(source, step) as file:
        place = copying.place_to_write(destination, [file])
        file.check_whole()
        return copying.copy(
            file,
            place,
            lambda keys: map(file.read, file.in_turn(keys)),
            subtree=subtree,
            skip=skip,
        )
