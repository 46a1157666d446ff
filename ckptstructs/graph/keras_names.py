"""What the generations of Keras call the same state. Files and live objects share these."""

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

# The optimizers whose state means the same in Keras 3 as in an old file.
RESUMABLE = ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")
# An optimizer's indexes into its state, and what it derives from that.
OPTIMIZER_BOOKKEEPING = frozenset(
    {"_variables", "_trainable_variables", "_index_dict", "_current_learning_rate"}
)
# Variables in legacy optimizers, and plain numbers in the others.
HYPERPARAMETERS = frozenset({"beta_1", "beta_2", "momentum", "rho", "decay"})
_LEGACY_SLOTS = {
    "m": "momentums",
    "momentum": "momentums",
    "v": "velocities",
    "rms": "velocities",
    "vhat": "velocity_hats",
    "mg": "average_gradients",
    "accumulator": "accumulators",
}


def optimizer_part(attribute: str) -> str:
    """Keras 3's name for an optimizer's attribute, less its leading underscores."""
    return "iterations" if attribute == "iter" else attribute.lstrip("_")


def legacy_slot(name: str) -> str:
    """Keras 3's name for a slot of a legacy optimizer."""
    return _LEGACY_SLOTS.get(name, name)
