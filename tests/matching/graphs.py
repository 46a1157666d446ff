"""Plain graphs, written as nested dicts whose leaves are shapes."""

from ckptstructs.graph import dtypes, labels
from ckptstructs.graph.dtypes import Spec
from ckptstructs.graph.nodes import (
    LayerNode,
    Node,
    OptimizerNode,
    StackNode,
    StoredNode,
    VariableNode,
)
from ckptstructs.graph.traversal import freeze, settle_paths
from ckptstructs.matching.match import Match
from ckptstructs.matching.plan import Plan


class Side:
    """Makes the nodes of a live root, or those of a file."""

    def __init__(self, is_live):
        self.is_live = is_live

    def tensor(self, shape, dtype="float32"):
        if self.is_live:
            return VariableNode(dtypes.named(dtype), shape)
        return StoredNode({"": "key"}, Spec(dtypes.named(dtype), shape))

    def node(self, described, cls=Node):
        if isinstance(described, Node):
            return described
        if isinstance(described, tuple):
            return self.tensor(described)
        return cls({name: self.node(part) for name, part in described.items()})

    def sequential(self, **widths):
        """A layer whose name starts with `dense` counts as unnamed."""
        model, stack = StackNode(), {}
        for number, (name, width) in enumerate(widths.items()):
            layer = self.node({"kernel": (width,)}, LayerNode)
            layer.label = labels.of_name(name, ["dense"])
            stack[f"layer_with_weights-{number}"] = layer
        model.is_sequential = True
        model.stack_layers(stack)
        return model

    def optimizer(self, algorithm, variables):
        made = self.node({"iterations": ()}, OptimizerNode)
        made.algorithm = algorithm
        made.slots = {("momentums", v): self.tensor(v.shape) for v in variables}
        return made


LIVE, FILE = Side(is_live=True), Side(is_live=False)


def plan(live, saved, rename=None, skip=()):
    roots = LIVE.node(live), FILE.node(saved)
    for root in roots:
        freeze(settle_paths(root))
    return Plan(Match(*roots, rename or {}, skip), is_old_file=False)


def loads(planned):
    """The file's paths that each live path is loaded from."""
    return {
        ours.path: " ".join(node.path for node in saved)
        for ours, saved in planned.loads.items()
    }
