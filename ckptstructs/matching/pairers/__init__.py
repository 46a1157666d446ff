"""One pairer for each kind of evidence, and which of them serve each scheme of file."""

from typing import NamedTuple

from ckptstructs.graph.schemes import Scheme
from ckptstructs.matching.pairers import by_class, by_name, by_path, by_scope, of_models
from ckptstructs.matching.pairing import Pairer


class Pairers(NamedTuple):
    """The pairers of one scheme.

    Attributes:
        children: Pairs what a name, an attribute or a key tells.
        layers: Then pairs the layers of Sequential and Functional models.
        lists_layers: Whether its files have layers in their order. None if names suffice.
    """

    children: Pairer
    layers: Pairer = of_models.layers_of_any_writer
    lists_layers: bool | None = True


PAIRERS = {
    Scheme.OBJECTS: Pairers(by_name.children, of_models.layers, None),
    Scheme.KERAS_2: Pairers(by_scope.of_keras_2),
    Scheme.KERAS_3: Pairers(by_class.children, by_class.layers),
    Scheme.SCOPES: Pairers(by_scope.of_tensorflow_1, lists_layers=False),
    Scheme.PATHS: Pairers(by_path.of_another_model, lists_layers=False),
    Scheme.OWN_PATHS: Pairers(by_path.of_this_model, lists_layers=None),
}
