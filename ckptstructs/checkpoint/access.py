"""Whether, and through which session, the state that a walk found can be reached."""

from typing import Any

import tensorflow as tf

from ckptstructs.errors import CheckpointError, shortened
from ckptstructs.frameworks import variables
from ckptstructs.frameworks.kinds import Kind
from ckptstructs.frameworks.walk import Live


def refuse_unsavable(nodes: list[Live], verb: str) -> None:
    refused = [node for node in nodes if node.refusal]
    if refused:
        reasons = [f"{node.shown}: {node.refusal}" for node in refused]
        raise CheckpointError(
            f"Cannot {verb} {shortened(reasons, separator='; ')}. To leave that out on "
            f"purpose, pass skip={[node.path for node in refused]}."
        )


def session_for(nodes: list[Live], session: Any) -> Any:
    """The session that holds the values of `nodes`, or None if they are eager."""
    if tf.inside_function():
        raise CheckpointError("Save and load outside tf.function, between its calls.")
    first = next((node.value for node in nodes if node.kind is Kind.VARIABLE), None)
    if tf.executing_eagerly() if first is None else not variables.in_graph(first):
        return None
    session = session or variables.default_session()
    if session is None:
        raise CheckpointError(
            "These variables belong to a tf.Graph. Pass session=, or make this call "
            "inside `with tf.compat.v1.Session():`."
        )
    return session
