"""A lookup layer's tokens, as it has them and as a file has them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptstructs.adapters.keras import layers
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.schemes import ASSETS, VOCABULARY_FILE

AS_AN_ASSET = f"/{ASSETS}/{VOCABULARY_FILE}"


class Tokens(NamedTuple):
    """A vocabulary, in the order of its rows.

    `reserved` counts the mask and out-of-vocabulary rows before them, if that is known.
    """

    listed: list[Any]
    reserved: int | None


def lookup_in(layer: Any) -> Any:
    """The layer that holds its vocabulary, or None if it has none."""
    inner = getattr(layer, "_lookup_layer", layer)
    return inner if "IndexLookup" in layers.keras_classes(type(inner)) else None


def of_lookup(lookup: Any) -> Tokens:
    from ckptstructs.adapters.tensorflow.states import Vocabulary

    return Tokens(
        Vocabulary(lookup).read(None)[""].tolist(), lookup._token_start_index()
    )


def facts_of(lookup: Any) -> dict[str, Any]:
    """How many rows come before the tokens, and how many of those are for unknown ones."""
    return {"reserved": lookup._token_start_index(), "unknown": lookup.num_oov_indices}


def in_file(arrays: Mapping[str, Array], lookup: Any) -> Tokens | None:
    """The tokens that a file has for the like of `lookup`, in our format or in Keras's."""
    if "" in arrays:
        return Tokens(arrays[""].tolist(), None)
    if AS_AN_ASSET not in arrays:
        return None
    lines = arrays[AS_AN_ASSET].tobytes().splitlines()
    special = {str(token).encode() for token in (lookup.mask_token, lookup.oov_token)}
    count = next((n for n, line in enumerate(lines) if line not in special), len(lines))
    is_text = lookup.vocabulary_dtype == "string"
    listed = [
        line if is_text or not line.lstrip(b"-").isdigit() else int(line)
        for line in lines[count:]
    ]
    return Tokens(listed, count or None)
