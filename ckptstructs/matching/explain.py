"""The message of a `MismatchError`: what does not fit, and the argument that helps."""

from collections.abc import Iterable, Iterator, Sequence

from ckptstructs.errors import MismatchError, shortened
from ckptstructs.graph.nodes import LayerNode, Node, OptimizerNode, TensorNode
from ckptstructs.graph.paths import quoted
from ckptstructs.graph.traversal import reach, tensors_among
from ckptstructs.matching.match import Match
from ckptstructs.matching.plan import Plan
from ckptstructs.matching.stacks import shapes_in

HOW_TO_BUILD = "Call the model on a batch first, or call its build(input_shape)."
_MOST_SUGGESTED = 8


def mismatch_error(
    name: str, plan: Plan, allow_missing: bool, allow_unused: bool
) -> MismatchError:
    report = plan.report(failed=True)
    missing = [] if allow_missing and plan.loads_a_weight else plan.missing
    unused = [] if allow_unused and plan.loads_a_weight else plan.unused
    rows = {
        "not built yet": shortened([node.shown for node in plan.unbuilt]),
        "missing from the file": shortened(report.missing) if missing else "",
        "only in the file": shortened(report.unused) if unused else "",
        "does not fit": shortened(
            [f"{node.shown} {problem}" for node, problem in plan.mismatched.items()],
            separator="\n" + " " * 26,
        ),
        "ambiguous": shortened(
            [ours.path for pairs in plan.ambiguous.values() for ours, _ in pairs]
        ),
    }
    lines = [f"{name} does not fit this model. Nothing was loaded."]
    lines += [f"  {title + ':':<24}{text}" for title, text in rows.items() if text]
    lines += _advice(plan, missing, unused)
    return MismatchError("\n".join(lines), report)


def _advice(
    plan: Plan, missing: Sequence[Node], unused: Sequence[Node]
) -> Iterator[str]:
    match = plan.match
    if plan.unbuilt:
        yield f"Weights exist only once their layers are built. {HOW_TO_BUILD}"
        return
    if subtree := _likely_subtree(match) if not plan.loads_a_weight else None:
        yield f"The model seems to sit further down. Pass subtree={quoted(subtree)}."
        return
    for alternative in plan.ambiguous.values():
        contested = {layer for both in alternative for layer in both}
        positional = [both for both in match.pairs if not contested.isdisjoint(both)]
        yield (
            "These layers have like shapes and no telling names, and may have changed "
            f"places. If they did, pass {_rename(alternative)}. If not, pass "
            f"{_rename(positional)}. These are two of the ways: if layers were added or "
            "removed, skip those, or pair the rest as you know them."
        )
    if plan.ambiguous:
        return  # What is missing or unused depends on the answer.
    ours, theirs = _whole_parts(missing, match), _whole_parts(unused, match)
    if moved := _lookalikes(ours, theirs):
        yield f"If that part was renamed, pass {_rename(moved)}."
    if not plan.loads_a_weight and not plan.mismatched:
        yield "No weight in the file has a place in the root."
        return
    misfits = [_layer_of(node) for node in plan.mismatched]
    parts = [n.path for n in (*ours, *misfits)] + [plan.file_path(n) for n in theirs]
    parts = list(dict.fromkeys(parts))
    flags = ["allow_missing=True"] * bool(missing) + ["allow_unused=True"] * bool(
        unused
    )
    if parts:
        listed = ", ".join(map(quoted, parts[:_MOST_SUGGESTED]))
        more = ", ..." if parts[_MOST_SUGGESTED:] else ""
        either = f", or {', '.join(flags)}" if flags and not misfits else ""
        renaming = (
            " For a renamed part, pass rename={...}." if flags and not moved else ""
        )
        yield f"To load the rest, pass skip=[{listed}{more}]{either}.{renaming}"
    if any(isinstance(n, LayerNode) and n.label.family for n in (*ours, *theirs)):
        yield (
            "Made-up names do not tell which of several like layers was added or removed, "
            "so this takes it for the last. If it was another, skip that one instead."
        )


def _rename(pairs: Iterable[tuple[Node, Node]]) -> str:
    items = [f"{quoted(theirs.path)}: {quoted(ours.path)}" for ours, theirs in pairs]
    return f"rename={{{', '.join(items)}}}"


def _whole_parts(tensors: Sequence[Node], match: Match) -> list[Node]:
    """The largest parts that hold `tensors` and have no counterpart at all."""
    parts: dict[Node, None] = {}
    for node in tensors:
        if node.parent and (variable := _variable_served_by(node)):
            if variable in match.partners:  # Otherwise it goes with its variable.
                parts[node.parent] = None
            continue
        while node.parent and node.parent not in match.partners and node.parent.parent:
            node = node.parent
        parts[node] = None
    return list(parts)


def _variable_served_by(node: Node) -> Node | None:
    slots = node.parent.slots if isinstance(node.parent, OptimizerNode) else {}
    return next((v for (_, v), slot in slots.items() if slot is node), None)


def _layer_of(node: Node) -> Node:
    """The layer, since half of one is seldom worth loading, or else the node."""
    above = node.parent
    if not isinstance(node, TensorNode):
        return node
    if isinstance(above, OptimizerNode) and above.slots:
        variable = _variable_served_by(node)
        return _layer_of(variable) if variable else above
    if isinstance(above, LayerNode | OptimizerNode) and above.parent:
        parts = above.children.values()
        return above if len(tensors_among(parts)) == len(parts) else node
    return node


def _lookalikes(ours: list[Node], theirs: list[Node]) -> list[tuple[Node, Node]]:
    """Pairs of parts that have the same shapes as each other, and as no other."""

    def unique(parts: list[Node]) -> dict[str, Node]:
        parts = [part for part in parts[:100] if not isinstance(part, OptimizerNode)]
        shapes = [str(shapes_in(part)) for part in parts]
        named = zip(shapes, parts, strict=True)
        return {shape: part for shape, part in named if shapes.count(shape) == 1}

    saved = unique(theirs)
    return [
        (part, saved[shape]) for shape, part in unique(ours).items() if shape in saved
    ]


def _likely_subtree(match: Match) -> str | None:
    """The part of the file that the most weights would load from."""
    candidates = [n for n in reach(match.saved)[1:40] if n.depth < 3 and n.children]

    def score(node: Node) -> int:
        trial = Match(match.live, node, {}, [])
        return len(tensors_among(ours for ours, _ in trial.pairs))

    best = max(candidates, key=score, default=None)
    return best.path if best and score(best) else None
