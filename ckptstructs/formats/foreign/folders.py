"""Which of the files in a folder has the model's weights."""

import contextlib
import json
import re
from collections.abc import Sequence

from ckptstructs.storage import locations
from ckptstructs.storage.locations import Location
from ckptstructs.storage.store import read_whole

KERAS_WEIGHTS, CONFIG = "model.weights.h5", "config.json"
# Beside a config, in the order in which Hugging Face's libraries look. A variant, such as
# `fp16`, stands before the last extension.
_OF_HUGGING_FACE = [
    rf"{stem}{index}{variant}{end}"
    for variant in ("", r"\.\w+")
    for base, extension in (
        ("(diffusion_pytorch_)?model", r"\.safetensors"),
        ("(diffusion_)?pytorch_model", r"\.bin"),
    )
    for stem, index, end in (
        (base, "", extension),
        (base, rf"{extension}\.index", r"\.json"),
    )
]
_INDEX = re.compile(r"(.*?)(\.weights|\.\w+\.index(\.\w+)?)\.json")
# Programs keep much else in such files, so they count only if there are no others.
_OF_ANY_CONTENT = re.compile(r".*\.(bin|pth?|npz)(\.index.*)?")


def files_of_weights(names: Sequence[str], readable: Sequence[str]) -> list[str]:
    """The candidates among all `names`, of which we could open the `readable` ones."""
    for pattern in _OF_HUGGING_FACE if CONFIG in names else ():
        if found := [name for name in readable if re.fullmatch(pattern, name)]:
            return found
    stems = [index[1] for index in map(_INDEX.fullmatch, readable) if index]
    shard = re.compile(
        "|".join(rf"{re.escape(s)}(\.\w+)?[-_.]\d.*" for s in stems) or "$"
    )
    found = [n for n in readable if _INDEX.fullmatch(n) or not shard.match(n)]
    return [name for name in found if not _OF_ANY_CONTENT.fullmatch(name)] or found


def is_an_unzipped_archive(file: Location) -> bool:
    """Whether these are the weights in a folder of `model.save(zipped=False)`.

    A preset of KerasHub has the same names, but its assets are a tokenizer's.
    """
    store = locations.store_of(file)
    if file.name == KERAS_WEIGHTS and store.has(CONFIG) and store.has("metadata.json"):
        with contextlib.suppress(ValueError, TypeError):
            noted = set(json.loads(read_whole(store, "metadata.json")))
            return noted <= {"keras_version", "date_saved"}
    return False
