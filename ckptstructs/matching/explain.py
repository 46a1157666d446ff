"""The message of a `MismatchError`: what does not fit, and the argument that helps."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from ckptstructs.errors import MismatchError, shortened
from ckptstructs.formats.bundle.saved import Saved
from ckptstructs.frameworks.kinds import Kind
from ckptstructs.graph import nodes as graph
from ckptstructs.graph.nodes import Node
from ckptstructs.graph.paths import quoted
from ckptstructs.matching.match import Match, shapes_in
from ckptstructs.matching.verdict import Verdict

HOW_TO_BUILD = "Call the model on a batch first, or call its build(input_shape)."
_MOST_SUGGESTED = 8


def mismatch_error(
    prefix: Path, verdict: Verdict, allow_missing: bool, allow_unused: bool
) -> MismatchError:
    report = verdict.report(failed=True)
    missing = [] if allow_missing and verdict.loads_a_weight else verdict.missing
    unused = [] if allow_unused and verdict.loads_a_weight else verdict.unused
    rows = {
        "not built yet": shortened([node.shown for node in verdict.unbuilt]),
        "missing from the file": shortened(report.missing) if missing else "",
        "only in the file": shortened(report.unused) if unused else "",
        "does not fit": shortened(
            [f"{node.shown} {problem}" for node, problem in verdict.mismatched.items()],
            separator="\n" + " " * 26,
        ),
        "ambiguous": shortened(
            [ours.path for pairs in verdict.ambiguous.values() for ours, _ in pairs]
        ),
    }
    lines = [f"{prefix} does not fit this model. Nothing was loaded."]
    lines += [f"  {title + ':':<24}{text}" for title, text in rows.items() if text]
    lines += _advice(verdict, list(missing), unused)
    return MismatchError("\n".join(lines), report)


def _advice(verdict: Verdict, missing: list[Node], unused: list[Node]) -> Iterator[str]:
    match = verdict.match
    if verdict.unbuilt:
        yield f"Weights exist only once their layers are built. {HOW_TO_BUILD}"
        return
    if subtree := _likely_subtree(match) if not verdict.loads_a_weight else None:
        yield f"The model seems to sit further down. Pass subtree={quoted(subtree)}."
        return
    for alternative in verdict.ambiguous.values():
        contested = {layer for both in alternative for layer in both}
        positional = [both for both in match.pairs if not contested.isdisjoint(both)]
        yield (
            "These layers have like shapes and no telling names, and may have changed "
            f"places. If they did, pass {_rename(alternative)}. If not, pass "
            f"{_rename(positional)}. These are two of the ways: if layers were added or "
            "removed, skip those, or pair the rest as you know them."
        )
    if verdict.ambiguous:
        return  # What is missing or unused depends on the answer.
    ours, theirs = _whole_parts(missing, match), _whole_parts(unused, match)
    if moved := _lookalikes(ours, theirs):
        yield f"If that part was renamed, pass {_rename(moved)}."
    if not verdict.loads_a_weight and not verdict.mismatched:
        yield "No weight in the file has a place in the root."
        return
    misfits = [_layer_of(node) for node in verdict.mismatched]
    parts = [n.path for n in (*ours, *misfits)] + [verdict.file_path(n) for n in theirs]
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
    if any(part.label and part.label.family for part in (*ours, *theirs)):
        yield (
            "Made-up names do not tell which of several like layers was added or removed, "
            "so this takes it for the last. If it was another, skip that one instead."
        )


def _rename(pairs: Iterable[tuple[Node, Node]]) -> str:
    items = [f"{quoted(theirs.path)}: {quoted(ours.path)}" for ours, theirs in pairs]
    return f"rename={{{', '.join(items)}}}"


def _whole_parts(tensors: list[Node], match: Match) -> list[Node]:
    """The largest parts that hold `tensors` and have no counterpart at all."""
    parts: dict[Node, None] = {}
    for node in tensors:
        if (
            node.parent
            and node.parent.slots
            and node not in node.parent.children.values()
        ):
            [(_, variable)] = [
                k for k, slot in node.parent.slots.items() if slot is node
            ]
            if variable in match.partners:  # Otherwise it goes with its variable.
                parts[node.parent] = None
            continue
        while node.parent and node.parent not in match.partners and node.parent.parent:
            node = node.parent
        parts[node] = None
    return list(parts)


def _layer_of(node: Node) -> Node:
    """The layer, since half of one is seldom worth loading, or else the node."""
    above = node.parent
    is_leaf_layer = (
        above is not None
        and above.parent is not None
        and getattr(above, "kind", None) in (Kind.LAYER, Kind.OPTIMIZER)
        and all(child.is_tensor for child in above.children.values())
    )
    if above and above.slots and node.is_tensor:
        owners = [v for (_, v), slot in above.slots.items() if slot is node]
        return _layer_of(owners[0]) if owners else above
    return above if above and is_leaf_layer and node.is_tensor else node


def _lookalikes(ours: list[Node], theirs: list[Node]) -> list[tuple[Node, Node]]:
    """Pairs of parts that have the same shapes as each other, and as no other."""

    def unique(parts: list[Node]) -> dict[str, Node]:
        shapes = [str(shapes_in(part)) for part in parts[:100] if part.slots is None]
        named = zip(shapes, [p for p in parts[:100] if p.slots is None], strict=True)
        return {shape: part for shape, part in named if shapes.count(shape) == 1}

    saved = unique(theirs)
    return [
        (part, saved[shape]) for shape, part in unique(ours).items() if shape in saved
    ]


def _likely_subtree(match: Match) -> str | None:
    """The part of the file that the most weights would load from."""
    candidates = [
        n for n in graph.reach(match.saved)[1:40] if n.depth < 3 and n.children
    ]

    def score(node: Node) -> int:
        trial = Match(match.live, cast(Saved, node), match.generation, {}, [])
        return sum(ours.is_tensor for ours, _ in trial.pairs)

    best = max(candidates, key=score, default=None)
    return best.path if best and score(best) else None
