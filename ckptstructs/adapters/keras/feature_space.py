"""A FeatureSpace is ready once it has been adapted, and a load must stand in for that."""

from typing import Any

from ckptstructs.adapters.keras.layers import keras_classes


def is_class_of_one(cls: type) -> bool:
    return "FeatureSpace" in keras_classes(cls)


def unbuilt_preprocessors(layers: list[Any]) -> list[Any]:
    """The Normalization layers, of the spaces among `layers`, that have no variables yet."""
    return [
        layer
        for space in layers
        if is_class_of_one(type(space))
        for layer in space.preprocessors.values()
        if "Normalization" in keras_classes(type(layer)) and not layer.built
    ]


def build(preprocessors: list[Any]) -> None:
    for layer in preprocessors:
        layer.build((None, 1))  # Each feature is one number.


def note_if_adapted(space: Any) -> None:
    names = space._list_adaptable_preprocessors()
    if all(_has_learned(space.preprocessors[name]) for name in names):
        space._is_adapted = True


def _has_learned(layer: Any) -> bool:
    layer = getattr(layer, "_lookup_layer", layer)
    if hasattr(layer, "lookup_table"):
        return bool(layer.lookup_table.size())
    if hasattr(layer, "bin_boundaries"):
        return bool(layer.bin_boundaries)
    return bool(layer.built)
