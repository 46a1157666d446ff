"""The handlers of Python's own types, and of those of Keras, TensorFlow, JAX and torch.

A `handlers` module imports no framework. One that does is imported only once an object of
its framework has turned up.
"""

from ckptstructs.adapters.jax import handlers as of_jax
from ckptstructs.adapters.keras import layer_nodes, optimizer_nodes, variables
from ckptstructs.adapters.python import arrays, objects, structures, values
from ckptstructs.adapters.tensorflow import handlers as of_tensorflow
from ckptstructs.adapters.torch import handlers as of_torch
from ckptstructs.adapters.torch.modules import MODULES
from ckptstructs.adapters.torch.trainers import TRAINERS
from ckptstructs.live.handlers import register
from ckptstructs.live.leaves import ArrayLeaves
from ckptstructs.live.states import States

# From the most general to the most particular.
register(*objects.HANDLERS, structures.RECORDS, *of_jax.HANDLERS, *of_torch.HANDLERS)
register(TRAINERS, MODULES)
register(
    *of_tensorflow.HANDLERS, *structures.HANDLERS, *values.HANDLERS, *arrays.HANDLERS
)
register(of_torch.SIZES, States(), ArrayLeaves(), variables.VARIABLES)
register(*layer_nodes.HANDLERS, optimizer_nodes.OPTIMIZERS)
