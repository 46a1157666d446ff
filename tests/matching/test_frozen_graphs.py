"""Nothing changes a graph once it is made, whatever the file and however the load ends."""

import contextlib
import warnings

import pytest

from ckptstructs import MismatchError, load_weights, named_weights, save_weights
from ckptstructs.checkpoint import prepare
from ckptstructs.graph.traversal import reachable
from ckptstructs.matching.match import Match
from tests.checkpoint.hooked import Counting
from tests.support import Net, built, dense, keras, needs_keras_3


def snapshot(roots):
    cached = ("members", "split")
    return [
        (
            node,
            dict(node.children),
            {k: v for k, v in vars(node).items() if k not in cached},
        )
        for root in roots
        for node in reachable(root)
    ]


def make():
    stack = keras.Sequential([keras.Input((3,)), dense(), dense()])
    model = built(Net([stack, Counting(3)]))
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def by_keras(model, path):
    model.save_weights(f"{path}.weights.h5")
    return f"{path}.weights.h5"


@needs_keras_3
@pytest.mark.parametrize(
    "write", [save_weights, by_keras, lambda m, _: named_weights(m)]
)
@pytest.mark.parametrize("root", [make, lambda: {"other": make(), "log": [1]}])
def test_a_load_only_reads_the_two_graphs(write, root, path, monkeypatch):
    seen = []

    def match(*arguments, **options):
        seen.append((arguments[:2], snapshot(arguments[:2])))
        return Match(*arguments, **options)

    monkeypatch.setattr(prepare, "Match", match)
    with contextlib.suppress(MismatchError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        load_weights(root(), write(make(), path))

    [(roots, before)] = seen
    assert snapshot(roots) == before
    for top in roots:
        with pytest.raises(TypeError):
            top.children["new"] = top
