"""A way to make and call each of Keras's own layers, from its signature."""

import contextlib
import inspect

from tests.support import keras

layers = keras.layers
# A value for each argument that a built-in layer requires.
ARGUMENTS = {
    **dict.fromkeys(("units", "filters", "num_heads", "key_dim", "head_dim"), 2),
    **dict.fromkeys(("num_query_heads", "num_key_value_heads", "output_dim"), 2),
    **dict.fromkeys(("kernel_size", "pool_size", "n", "output_size"), 1),
    **dict.fromkeys(("height", "width", "size", "input_dim", "num_bins"), 4),
    **dict.fromkeys(("rate", "stddev", "factor", "scale", "scale_factor"), 0.5),
    **dict.fromkeys(("height_factor", "width_factor"), 0.5),
    "value_range": (0, 1),
    "equation": "ab,bc->ac",
    "output_shape": 2,
    "target_shape": (-1,),
    "dims": (1,),
    "activation": "relu",
    "function": abs,
}
MADE_BY_HAND = {
    "RNN": lambda: layers.RNN([layers.GRUCell(2), layers.LSTMCell(2)]),
    "StackedRNNCells": lambda: layers.RNN(layers.StackedRNNCells([layers.GRUCell(2)])),
    "GRUCell": lambda: layers.RNN(layers.GRUCell(2, dropout=0.1)),
    "LSTMCell": lambda: layers.RNN(layers.LSTMCell(2), stateful=True),
    "SimpleRNNCell": lambda: layers.RNN(layers.SimpleRNNCell(2)),
    "Bidirectional": lambda: layers.Bidirectional(layers.LSTM(2)),
    "TimeDistributed": lambda: layers.TimeDistributed(layers.Dense(2)),
    "SpectralNormalization": lambda: layers.SpectralNormalization(layers.Dense(2)),
    "Pipeline": lambda: layers.Pipeline([layers.RandomFlip(), layers.Normalization()]),
    "GroupNormalization": lambda: layers.GroupNormalization(2),
    "Attention": lambda: layers.Attention(use_scale=True, dropout=0.1),
    "CategoryEncoding": lambda: layers.CategoryEncoding(4),
    "RandomPosterization": lambda: layers.RandomPosterization(4),
    "MaxNumBoundingBoxes": lambda: layers.MaxNumBoundingBoxes(4),
    "Dot": lambda: layers.Dot(1),
    "STFTSpectrogram": lambda: layers.STFTSpectrogram(frame_length=2, frame_step=1),
}
# Bases, wrappers of other frameworks, and layers whose state is learned, not built.
TESTED_ELSEWHERE = """
    AbstractRNNCell DenseFeatures Discretization FlaxLayer InputLayer IntegerLookup
    JaxLayer Layer StringLookup TFSMLayer TextVectorization TorchModuleWrapper Wrapper
""".split()  # noqa: SIM905
NAMES = sorted(
    {
        cls.__name__
        for _, cls in inspect.getmembers(layers, inspect.isclass)
        if issubclass(cls, layers.Layer) and hasattr(layers, cls.__name__)
    }.difference(TESTED_ELSEWHERE)
)
SHAPES = [(4,), (4, 4), (4, 4, 3), (4, 4, 4, 3), (2, 4, 4, 4, 3)]


def made(name):
    if name in MADE_BY_HAND:
        return MADE_BY_HAND[name]()
    cls = getattr(layers, name)
    required = [
        parameter.name
        for parameter in inspect.signature(cls).parameters.values()
        if parameter.default is parameter.empty and "args" not in parameter.name
    ]
    return cls(**{argument: ARGUMENTS[argument] for argument in required})


def model_of(name):
    """A Functional model around the layer, or None if it has no state to save."""
    for shape in SHAPES:
        x = keras.Input(shape, batch_size=2)
        for arguments in ([x], [[x, x]], [x, x]):
            layer = made(name)
            with contextlib.suppress(Exception):  # Not the input that it takes.
                y = layer(*arguments)
                return keras.Model(x, y) if layer.variables else None
    # One that takes no such input must then be unable to make a variable.
    assert "add_weight" not in inspect.getsource(type(layer))
    return None
