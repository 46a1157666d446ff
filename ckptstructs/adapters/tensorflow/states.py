"""TensorFlow's state that is no variable: tables, vocabularies, iterators."""

from typing import Any

import numpy as np
import tensorflow as tf

from ckptstructs.adapters.tensorflow import trackables
from ckptstructs.adapters.tensorflow.sessions import evaluate
from ckptstructs.graph.roles import Role
from ckptstructs.live.leaves import (
    Arrays,
)
from ckptstructs.live.states import ObjectState, State, Stored


def of_trackable(trackable: Any) -> State | None:
    if trackables.is_mutable_table(trackable):
        return Table(trackable)
    if isinstance(trackable, tf.train.experimental.PythonState):
        return ObjectState(trackable.serialize, trackable.deserialize)
    iterator = getattr(trackable, "_iterator", trackable)  # As in `as_numpy_iterator`.
    if isinstance(iterator, tf.data.Iterator) and hasattr(
        iterator, "_iterator_resource"
    ):
        return Iterator(iterator)
    return None


class Iterator(State):
    """Where a `tf.data` iterator is, with what it has buffered."""

    def read(self, session: Any) -> Arrays:
        state = tf.raw_ops.SerializeIterator(
            resource_handle=self.owner._iterator_resource
        )
        return {"": evaluate(tf.io.serialize_tensor(state), session)}

    def objection(self, arrays: Stored, session: Any) -> str | None:
        if arrays.keys() == {""} and arrays[""].dtype == object and not arrays[""].ndim:
            return None
        return "is other state in the file than we save of an iterator"

    def write(self, arrays: Arrays, session: Any) -> None:
        tf.raw_ops.DeserializeIterator(
            resource_handle=self.owner._iterator_resource,
            serialized=tf.io.parse_tensor(arrays[""].item(), tf.variant),
        )


class Table(State):
    attribute = "table"

    def read(self, session: Any) -> Arrays:
        return dict(evaluate(trackables.table_tensors(self.owner), session))

    def write(self, arrays: Arrays, session: Any) -> None:
        if session is None:
            tensors = {suffix: tf.constant(array) for suffix, array in arrays.items()}
            trackables.restore_table(self.owner, tensors)
            return
        with session.graph.as_default():
            # Of unknown shape: shape inference rejects what a dense table exports.
            feeds = {s: tf.compat.v1.placeholder(a.dtype) for s, a in arrays.items()}
            op = trackables.restore_table(self.owner, feeds)
        session.run(op, {feeds[suffix]: array for suffix, array in arrays.items()})


class Vocabulary(State):
    """A lookup layer's tokens, which sit in a table that TensorFlow never saves."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        if owner._has_input_vocabulary or owner._frozen_vocab_size:
            self.role = Role.GIVEN

    def fixed_size(self) -> int:
        """Other layers, such as an embedding, were made for a vocabulary of its size."""
        if not (tf.executing_eagerly() and self.owner.lookup_table.size()):
            return 0
        return int(self.owner.vocabulary_size())

    def read(self, session: Any) -> Arrays:
        layer = self.owner
        tokens = np.empty(0, tf.as_dtype(layer.vocabulary_dtype).as_numpy_dtype)
        if evaluate(layer.lookup_table.size(), session):
            keys, values = evaluate(layer.lookup_table.export(), session)
            indices, tokens = (keys, values) if layer.invert else (values, keys)
            tokens = tokens[np.argsort(indices)]
        if layer.output_mode != "tf_idf":
            return {"": tokens}
        weights = getattr(layer, "idf_weights_const", None)
        weights = [] if weights is None else evaluate(weights, session)
        return {"": tokens, "-idf_weights": np.asarray(weights, "float32")}

    def objection(self, arrays: Stored, session: Any) -> str | None:
        if reason := super().objection(arrays, session):
            return reason
        layer = self.owner
        size = len(arrays[""]) + layer._token_start_index()
        if session is not None and not self._holds(arrays, session):
            return "differs from the file's, and cannot be replaced in graph mode"
        if layer.max_tokens and size > layer.max_tokens:
            return f"has {size} tokens in the file, but max_tokens={layer.max_tokens}"
        if self.fixed_size() not in (0, size):
            return f"has {size} tokens in the file, {self.fixed_size()} here"
        sets_width = layer.output_mode != "int" and not layer.pad_to_max_tokens
        if sets_width and layer._frozen_vocab_size not in (None, size):
            return f"has {size} tokens in the file, {layer._frozen_vocab_size} here"
        return None

    def caution(self, arrays: Stored, session: Any) -> str | None:
        if self.owner.input_vocabulary is None or self._holds(arrays, session):
            return None
        return "replaces the vocabulary that its constructor was given"

    def _holds(self, arrays: Arrays, session: Any) -> bool:
        own = self.read(session)
        return all(np.array_equal(own[suffix], arrays[suffix]) for suffix in own)

    def write(self, arrays: Arrays, session: Any) -> None:
        if self._holds(arrays, session):
            return
        # Not `set_vocabulary`, which passes through NumPy strings and drops NULs.
        layer, tokens = self.owner, arrays[""]
        if len(tokens):
            layer.lookup_table = layer._lookup_table_from_tokens(tf.constant(tokens))
            layer._frozen_vocab_size = layer.vocabulary_size()
        else:
            layer.lookup_table = layer._uninitialized_lookup_table()
            layer._frozen_vocab_size = None
        if layer.input_vocabulary is not None:
            # The layer's config is made from this.
            layer.input_vocabulary = layer.get_vocabulary(include_special_tokens=False)
        if "-idf_weights" in arrays:
            weights = tf.constant(arrays["-idf_weights"])
            layer.idf_weights = tf.Variable(weights, trainable=False, shape=[None])
            layer.idf_weights_const = weights
            if layer.input_idf_weights is not None:
                # The config has a weight for each token but the special ones.
                start = layer._token_start_index()
                own = arrays["-idf_weights"][start : start + len(tokens)]
                layer.input_idf_weights = own.tolist()
