"""The message of a `MismatchError`: what does not fit, and the argument that helps."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import cast

from ckptstructs.errors import MismatchError, shortened
from ckptstructs.graph import keras_names, torch_names
from ckptstructs.graph.dtypes import Shape
from ckptstructs.graph.nodes import LayerNode, LeafNode, Node, OptimizerNode
from ckptstructs.graph.paths import quoted
from ckptstructs.graph.roles import Role
from ckptstructs.graph.schemes import HOOKS, Scheme
from ckptstructs.graph.traversal import leaves_among, reachable
from ckptstructs.matching import growth
from ckptstructs.matching.match import Match
from ckptstructs.matching.pairing import (
    shapes_in,
)
from ckptstructs.matching.plan import Plan

HOW_TO_BUILD = "Call the model on a batch first, or call its build(input_shape)."
_MOST_SUGGESTED = 8
_ONLY_OF_KERAS = keras_names.WEIGHT_NAMES - {"bias"}
_OF_TORCH = re.compile(r"(.*\.)?(weight(_ih.*)?|in_proj_weight)")


def mismatch_error(
    name: str,
    plan: Plan,
    allow_missing: bool,
    allow_unused: bool,
    unavailable: Collection[str] = (),
    is_from_an_older_release: bool = False,
    is_of_transformers: bool = False,
) -> MismatchError:
    """Words all that does not fit, with what to do.

    No advice is given that needs one of the `unavailable` arguments.
    """
    report = plan.report(failed=True)
    missing = [] if allow_missing and plan.loads_something else plan.missing
    is_short = bool(missing or (plan.missing_within and not allow_missing))
    unused = [] if allow_unused and plan.loads_something else plan.unused
    rows = {
        "not built yet": shortened([node.shown for node in plan.unbuilt]),
        "missing from the file": shortened(report.missing) if is_short else "",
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
    lines += filter(
        None, (_usable(a, unavailable) for a in _advice(plan, missing, unused))
    )
    if is_of_transformers and missing and unused:
        lines.append(
            "transformers names some weights differently in its files than in its models, "
            "and from_pretrained converts those keys. Load this one with from_pretrained."
        )
    is_no_weight = any(node.role is not Role.WEIGHT for node in missing)
    if is_from_an_older_release and is_short and (is_no_weight or not missing):
        lines.append(
            "An earlier release wrote this file, and saved less. For what it lacks to keep "
            "its value, pass allow_missing=True."
        )
    elif is_short and not missing:
        lines.append("For that to keep its value, pass allow_missing=True.")
    return MismatchError("\n".join(lines), report)


def _usable(advice: str, unavailable: Collection[str]) -> str:
    """The sentences of some advice, up to the first that names an unavailable argument."""
    sentences = re.split(r"(?<=\.) (?=[A-Z])", advice)
    return " ".join(
        itertools.takewhile(
            lambda s: all(f"{n}=" not in s for n in unavailable), sentences
        )
    )


def cautions(
    name: str, plan: Plan, unavailable: Collection[str], has_loose_slots: bool
) -> list[str]:
    """What to warn of in a load that goes ahead."""
    return [_usable(c, unavailable) for c in _cautions(name, plan, has_loose_slots)]


def _cautions(name: str, plan: Plan, has_loose_slots: bool) -> Iterator[str]:
    active = set(plan.active) if plan.match.unsure else ()
    has_loose_slots |= any(
        len(leaves_among(reachable(n))) > 2 for n in plan.match.loose
    )
    if kept := [node.path for node in plan.beyond_format]:
        yield (
            f"In loading {name}, {shortened(kept)} is not in the file, whose format cannot "
            "hold it, and keeps its value. If that is meant, pass it to skip."
        )
    if unsure := [node.path for node in plan.match.unsure if node in active]:
        yield (
            f"{shortened(unsure)} have look-alikes, and {name} does not tell for sure "
            "which is which, so they go by position. If they have changed places, "
            "pass rename={...}."
        )
    optimizers = [n for n in plan.active if isinstance(n, OptimizerNode)]
    fresh = [node.shown for node in optimizers if node not in plan.match.partners]
    if fresh and has_loose_slots:
        yield (
            f"{name} has optimizer state, but does not say which variable each part is "
            f"for, so {shortened(fresh)} is not loaded. If that is meant, pass it to skip."
        )


def _advice(
    plan: Plan, missing: Sequence[Node], unused: Sequence[Node]
) -> Iterator[str]:
    match = plan.match
    if plan.unbuilt:
        yield f"Weights exist only once their layers are built. {HOW_TO_BUILD}"
        return
    lacks_kernels = any(node.name.lstrip("_") in _ONLY_OF_KERAS for node in missing)
    has_torchs = any(_OF_TORCH.fullmatch(node.name) for node in unused)
    has_torchs &= torch_names.UNPAIRED not in match.saved.children
    if lacks_kernels and has_torchs and match.scheme is not Scheme.SCOPES:
        yield (
            "The file looks like torch's, whose weights have other names and axes. If this "
            'model has the paths of the module, pass layout="torch". If not, pass the '
            "layout that port_weights finds."
        )
        return
    # What is left to a module's own code counts as loaded, though the file may lack it.
    has_no_pairs = not (
        plan.loads_something and (plan.loads or plan.states or plan.bases)
    )
    if has_no_pairs and (subtree := _likely_subtree(match)):
        yield f"The model seems to sit further down. Pass subtree={quoted(subtree)}."
        return
    if plan.other_bases and missing:
        yield (
            "The file was saved with skip_frozen=True, on frozen weights other than "
            "these. Load that base first. To use this one anyway, pass allow_missing=True."
        )
        return
    if plan.reordered:
        meant = _rename(((n, match.partners[n][0]) for n in plan.reordered), None)
        yield f"Those weights would not mean what they did. If that is meant, pass {meant}."
    is_of_keras = match.scheme in (Scheme.KERAS_2, Scheme.KERAS_3)
    if is_of_keras and not match.unrecorded.isdisjoint(plan.ambiguous):
        # Nothing shows a change, so another way is not spelled out: it would look as good.
        contested = {
            n for pairs in plan.ambiguous.values() for both in pairs for n in both
        }
        in_order = [both for both in match.pairs if not contested.isdisjoint(both)]
        yield (
            "These layers have like shapes and no telling names, and the file does not "
            "record the attribute or key of each. If the model makes them in the order in "
            "which the saved one did, pass by_position=True, which loads them as Keras "
            f"does. That pairs them as {_rename(in_order, None)} does. If their order has "
            "changed, pass that with the right paths."
        )
        return
    for alternative in list(plan.ambiguous.values())[:2]:
        contested = {layer for both in alternative for layer in both}
        positional = [both for both in match.pairs if not contested.isdisjoint(both)]
        yield (
            "These layers have like shapes and no telling names, and may have changed "
            f"places. If they did, pass {_rename(alternative, None)}. If not, pass "
            f"{_rename(positional, None)}. These are two of the ways: if layers were added or "
            "removed, skip those, or pair the rest as you know them."
        )
    if plan.ambiguous and is_of_keras:
        yield "To load them in their order, as Keras does, pass by_position=True."
    if plan.ambiguous:
        return  # What is missing or unused depends on the answer.
    if any(node.name.startswith("lora_") for node in unused):
        yield "The file has LoRA adapters. To load them, call enable_lora first."
    elif any(node.name.startswith("lora_") for node in missing):
        yield "The file has no LoRA adapters. Load it before you call enable_lora."
    ours, theirs = _whole_parts(missing, match), _whole_parts(unused, match)
    if moved := _lookalikes(ours, theirs):
        yield f"If that part was renamed, pass {_rename(moved)}."
    if not plan.loads_something and not plan.mismatched:
        yield "No weight in the file has a place in the root."
        return
    yield from _of_growth(plan)
    leaves = {
        node
        for node in plan.active
        if all(isinstance(child, LeafNode) for child in node.children.values())
    }
    misfits = [_layer_of(node, leaves) for node in plan.mismatched]
    parts = [n.path for n in (*ours, *misfits)] + [plan.file_path(n) for n in theirs]
    parts = list(dict.fromkeys(parts))
    allowances = {"allow_missing=True": missing, "allow_unused=True": unused}
    flags = [flag for flag, nodes in allowances.items() if nodes]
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


def _of_growth(plan: Plan) -> Iterator[str]:
    larger = [
        node
        for node, saved in plan.loads.items()
        if node in plan.mismatched
        and not _variable_served_by(node)
        and plan.mismatched[node].endswith(f"{node.shape} here")
        and node.size
        and growth.leading(saved[0].shape or (), cast(Shape, node.shape))
    ]
    # A layer, or a structure's own member.
    parts = [n.parent if isinstance(n.parent, LayerNode) else n for n in larger]
    listed = [quoted(path) for path in dict.fromkeys(n.path for n in parts)]
    more = ", ..." if listed[_MOST_SUGGESTED:] else ""
    vocabularies = [n for n in plan.states if n.role in (Role.GIVEN, Role.LEARNED)]
    vocabularies += [n for n in plan.mismatched if "tokens in" in plan.mismatched[n]]
    for node in vocabularies[-1:] if plan.mismatched else ():
        if (layer := node.parent) and node.name in ("vocabulary", HOOKS):
            ids = quoted(layer.path.removesuffix("/_lookup_layer"))
            tables = listed[:_MOST_SUGGESTED] or ["its table"]
            rules = ", ".join(f"{table}: {ids}" for table in tables)
            yield f"To have rows follow a new vocabulary, pass grow={{{rules}}}."
    if listed:
        yield (
            f"If that has grown, pass grow=[{', '.join(listed[:_MOST_SUGGESTED])}{more}]. "
            "The old values lead, so old classes and tokens must keep their numbers."
        )


def _rename(
    pairs: Iterable[tuple[Node, Node]], most: int | None = _MOST_SUGGESTED
) -> str:
    items = [f"{quoted(theirs.path)}: {quoted(ours.path)}" for ours, theirs in pairs]
    more = ", ..." if most and items[most:] else ""
    return f"rename={{{', '.join(items[:most])}{more}}}"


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
    above = node.parent
    return above.variable_of.get(node) if isinstance(above, OptimizerNode) else None


def _layer_of(node: Node, leaves: set[Node]) -> Node:
    """The layer, since half of one is seldom worth loading, or else the node."""
    above = node.parent
    if not isinstance(node, LeafNode):
        return node
    if isinstance(above, OptimizerNode) and above.slots:
        variable = _variable_served_by(node)
        return _layer_of(variable, leaves) if variable else above
    if isinstance(above, LayerNode | OptimizerNode) and above.depth:
        return above if above in leaves else node
    return node


def _lookalikes(ours: list[Node], theirs: list[Node]) -> list[tuple[Node, Node]]:
    """Pairs of parts that have the same shapes as each other, and as no other."""

    def unique(parts: list[Node]) -> dict[str, Node]:
        parts = [
            part
            for part in parts[:100]
            if not isinstance(part, OptimizerNode) and shapes_in(part)
        ]
        shapes = [str(shapes_in(part)) for part in parts]
        named = zip(shapes, parts, strict=True)
        return {shape: part for shape, part in named if shapes.count(shape) == 1}

    saved = unique(theirs)
    return [
        (part, saved[shape]) for shape, part in unique(ours).items() if shape in saved
    ]


def _likely_subtree(match: Match) -> str | None:
    """The part of the file that the most weights would load from."""
    candidates = [n for n in reachable(match.saved)[1:40] if n.depth < 3 and n.children]

    def score(node: Node) -> int:
        trial = Match(match.live, node, {}, [], match.scheme)
        return len(leaves_among(ours for ours, _ in trial.pairs))

    best = max(candidates, key=score, default=None)
    return best.path if best and score(best) else None
