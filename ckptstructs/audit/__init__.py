"""`audit`: the state in a model that Keras would fail to train, drop, or swap."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckptstructs.audit.findings import Finding


def audit(root: Any) -> list[Finding]:
    """Lists the state that Keras would not train, would not save, or could swap.

    It changes nothing, and suits a unit test: `assert not audit(model)`. Build the
    model first, so that all its state exists.

    Args:
        root: A model, layer, container or `tf.Module`, or a dict of them.
    """
    # Here, since the package imports this module at once: it shares the function's name.
    from ckptstructs.audit.checks import findings_in

    return findings_in(root)
