"""What the generations of Keras call the same state. Files and live objects share these."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

# A layer's edge in an old file, and what Keras 3 calls it, where the old is not found.
RENAMED = {
    "depthwise_kernel": "kernel",
    "summary": "bin_boundaries",
}
# A lookup layer's scratch state of `adapt`, or a view of its vocabulary.
LOOKUP_SCRATCH = frozenset(
    {"token_counts", "token_document_counts", "num_documents", "idf_weights"}
)
# What preprocessing layers learn, whose size is no mark of the layer.
LEARNED = ("vocabulary", "bin_boundaries")
# The built-in layers that can hold state. Keras makes up their names from these.
LAYERS_WITH_STATE = frozenset(
    """
    AdditiveAttention Attention BatchNormalization Bidirectional Conv1D
    Conv1DTranspose Conv2D Conv2DTranspose Conv3D Conv3DTranspose ConvLSTM1D ConvLSTM2D
    ConvLSTM3D Dense DepthwiseConv1D DepthwiseConv2D Discretization EinsumDense
    Embedding Functional GRU GRUCell GroupNormalization GroupQueryAttention
    IntegerLookup LSTM LSTMCell Layer LayerNormalization Model MultiHeadAttention
    Normalization PReLU Pipeline RMSNormalization RNN ReversibleEmbedding STFTSpectrogram
    SeparableConv1D SeparableConv2D Sequential SimpleRNN SimpleRNNCell
    SpectralNormalization StackedRNNCells StringLookup TextVectorization TimeDistributed

    AlphaDropout Dropout GaussianDropout GaussianNoise RandomBrightness RandomContrast
    RandomCrop RandomFlip RandomRotation RandomTranslation RandomZoom SpatialDropout1D
    SpatialDropout2D SpatialDropout3D
    """.split()  # noqa: SIM905
)

# What TensorFlow 1's layers called themselves and their variables, and what Keras does.
TF1_FAMILIES = {
    "fullyconnected": "dense",
    "conv": "conv2d",
    "batchnorm": "batchnormalization",
    "layernorm": "layernormalization",
}
TF1_WEIGHTS = {
    **dict.fromkeys(("weights", "weight", "W", "w", "filter"), "kernel"),
    **dict.fromkeys(("biases", "bias_weights", "b"), "bias"),
    "embedding": "embeddings",
    "embedding_weights": "embeddings",
}
_USUAL_WEIGHTS = {
    "dense|einsumdense|(depthwise)?conv.d(transpose)?": "kernel bias",
    "separableconv.d": "depthwise_kernel pointwise_kernel bias",
    "(conv)?(lstm|gru|simplernn)cell": "kernel recurrent_kernel bias",
    "embedding": "embeddings",
    "prelu": "alpha",
}
_ALL_WEIGHTS = {
    "batchnormalization": "gamma beta moving_mean moving_variance",
    "layernormalization": "gamma beta",
    "groupnormalization": "gamma beta",
    "normalization": "adapt_mean adapt_variance count",
}

# The optimizers whose state means the same in Keras 3 as in an old file.
RESUMABLE = ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")
# An optimizer's indexes into its state, and what it derives from that.
OPTIMIZER_BOOKKEEPING = frozenset(
    {"_variables", "_trainable_variables", "_index_dict", "_current_learning_rate"}
)
# Variables in legacy optimizers, and plain numbers in the others.
HYPERPARAMETERS = frozenset({"beta_1", "beta_2", "momentum", "rho", "decay"})
# The settings that decide which slots an optimizer has.
SLOT_OPTIONS = (
    "amsgrad",
    "centered",
    "momentum",
    "use_ema",
    "gradient_accumulation_steps",
)
# The names of the variables of Keras's own layers.
WEIGHT_NAMES = frozenset(
    " ".join([*_USUAL_WEIGHTS.values(), *_ALL_WEIGHTS.values()]).split()
)
_LEGACY_SLOTS = {
    "m": "momentums",
    "momentum": "momentums",
    "v": "velocities",
    "rms": "velocities",
    "vhat": "velocity_hats",
    "mg": "average_gradients",
    "accumulator": "accumulators",
}


def usual_weights(family: str, shapes: Sequence[tuple[int, ...]]) -> list[str]:
    """Names to show for the variables that Keras 3 stores by number, or else none.

    A layer whose class is not known is taken for a Dense if it has the shapes of one.
    """
    if not family and len(shapes) == 2 and shapes[0][1:][-1:] == shapes[1] != ():
        family = "dense"
    if len(names := _ALL_WEIGHTS.get(family, "").split()) == len(shapes):
        return names
    for pattern, listed in _USUAL_WEIGHTS.items():
        if re.fullmatch(pattern, family) and len(listed.split()) >= len(shapes):
            return listed.split()[: len(shapes)]
    return []


def configured_weights(family: str, config: Mapping[str, Any]) -> list[str]:
    """The variables of a normalization, which its settings decide. For other layers, none."""
    if "gamma" not in (names := _ALL_WEIGHTS.get(family, "").split()) or not config:
        return []
    is_rms = config.get("rms_scaling")
    wanted = {
        "gamma": config.get("scale") or is_rms,
        "beta": config.get("center") and not is_rms,
    }
    return [name for name in names if wanted.get(name, True)]


def in_natural_order(name: str) -> list[tuple[int, str]]:
    """A key that puts `dense_2` before `dense_10`."""
    return [(len(part) * part.isdecimal(), part) for part in re.split(r"(\d+)", name)]


def optimizer_part(attribute: str) -> str:
    """Keras 3's name for an optimizer's attribute, less its leading underscores."""
    return "iterations" if attribute == "iter" else attribute.lstrip("_")


def legacy_slot(name: str) -> str:
    """Keras 3's name for a slot of a legacy optimizer."""
    return _LEGACY_SLOTS.get(name, name)


def common_settings(config: Mapping[str, Any]) -> str:
    """The settings that a stored config and a layer's attributes give alike, on any Keras."""
    names = ("strides", "pool_size", "dilation_rate", "padding", "go_backwards")
    values = map(config.get, names)
    return repr([list(v) if isinstance(v, list | tuple) else v for v in values])


# The name of the slots that `use_ema` keeps.
AVERAGES = "model_variables_moving_average"
