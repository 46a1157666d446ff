"""State that is not a variable: tables, and what preprocessing layers have learned."""

import abc
from typing import Any

import numpy as np
import tensorflow as tf

from ckptstructs.frameworks.tensorflow import trackables
from ckptstructs.frameworks.variables import as_array

# Arrays by the suffix that their key has in a checkpoint.
Arrays = dict[str, Any]


class State(abc.ABC):
    """Saved as a few arrays whose lengths may differ from run to run."""

    # The attribute name that TensorFlow's own checkpoints give this state.
    attribute = "VARIABLE_VALUE"

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    @abc.abstractmethod
    def read(self, session: Any) -> Arrays: ...

    @abc.abstractmethod
    def write(self, arrays: Arrays, session: Any) -> None: ...

    def objection(self, arrays: Arrays, session: Any) -> str | None:
        """Why `arrays` cannot be written here, if they cannot."""
        own = self.read(session)
        if _layout(arrays) != _layout(own):
            return f"holds {_layout(arrays)} in the file, {_layout(own)} here"
        return None


def _layout(arrays: Arrays) -> str:
    return ", ".join(
        f"{tf.as_dtype(array.dtype).name} rows of shape {array.shape[1:]}"
        for _, array in sorted(arrays.items())
    )


def _evaluate(tensors: Any, session: Any) -> Any:
    if session is None:
        return tf.nest.map_structure(as_array, tensors)
    return session.run(tensors)


class Table(State):
    attribute = "table"

    def read(self, session: Any) -> Arrays:
        return dict(_evaluate(trackables.table_tensors(self.owner), session))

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

    def is_set(self) -> bool:
        return bool(self.owner._has_input_vocabulary or self.owner._frozen_vocab_size)

    def read(self, session: Any) -> Arrays:
        layer = self.owner
        tokens = np.empty(0, tf.as_dtype(layer.vocabulary_dtype).as_numpy_dtype)
        if _evaluate(layer.lookup_table.size(), session):
            keys, values = _evaluate(layer.lookup_table.export(), session)
            indices, tokens = (keys, values) if layer.invert else (values, keys)
            tokens = tokens[np.argsort(indices)]
        if layer.output_mode != "tf_idf":
            return {"": tokens}
        weights = getattr(layer, "idf_weights_const", None)
        weights = [] if weights is None else _evaluate(weights, session)
        return {"": tokens, "-idf_weights": np.asarray(weights, "float32")}

    def objection(self, arrays: Arrays, session: Any) -> str | None:
        if reason := super().objection(arrays, session):
            return reason
        layer = self.owner
        size = len(arrays[""]) + layer._token_start_index()
        if session is not None and not self._holds(arrays, session):
            return "differs from the file's, and cannot be replaced in graph mode"
        if layer.max_tokens and size > layer.max_tokens:
            return f"has {size} tokens in the file, but max_tokens={layer.max_tokens}"
        sets_width = layer.output_mode != "int" and not layer.pad_to_max_tokens
        if sets_width and layer._frozen_vocab_size not in (None, size):
            return f"has {size} tokens in the file, {layer._frozen_vocab_size} here"
        return None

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


class BinBoundaries(State):
    """What a Discretization layer has learned."""

    def read(self, session: Any) -> Arrays:
        boundaries = self.owner.bin_boundaries
        return {"": np.array([] if boundaries is None else list(boundaries), "float64")}

    def objection(self, arrays: Arrays, session: Any) -> str | None:
        if not self._is_summary(arrays) and len(arrays[""]) >= self.owner.num_bins:
            return f"has {len(arrays['']) + 1} bins in the file, {self.owner.num_bins} here"
        return None

    @staticmethod
    def _is_summary(arrays: Arrays) -> bool:
        """Keras 2's own checkpoints hold the quantiles that the boundaries come from."""
        return bool(arrays[""].ndim == 2)

    def write(self, arrays: Arrays, session: Any) -> None:
        layer = self.owner
        if not self._is_summary(arrays):
            layer.bin_boundaries = arrays[""].tolist() or None
            return
        if isinstance(layer.summary, tf.Variable):
            layer.summary.assign(arrays[""])
        else:
            layer.summary = arrays[""]
        layer.finalize_state()
