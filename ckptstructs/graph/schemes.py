"""The ways in which files say where a tensor belongs."""

import enum

# In a Keras 3 file, the edge to a layer's files. And the edge to all that the file has
# for a layer that loads itself.
ASSETS, HOOKS = "assets", "own_variables"


class Scheme(enum.Enum):
    """The values are part of our format."""

    OBJECTS = "objects"  # An object graph: our own files, and TensorFlow 2's.
    KERAS_2 = "keras2"  # Layers in order, each with a flat list of named weights.
    KERAS_3 = "keras3"  # Attributes, and then classes and positions.
    SCOPES = "scopes"  # TensorFlow 1's variable names.
    PATHS = "paths"  # Paths, from another model.
    OWN_PATHS = "own_paths"  # The root's very own paths.


# The asset in which Keras keeps a lookup layer's tokens, one to a line.
VOCABULARY_FILE = "vocabulary.txt"
