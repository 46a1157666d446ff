"""The processes that train one model together."""

from collections.abc import Iterable
from typing import Any

from ckptstructs.frameworks import uses_tensorflow


class Workers:
    """Just this process. An engine for several overrides all three."""

    are_several = False
    is_chief = True

    def agree(self, number: int, *, failed: bool) -> tuple[int, bool]:
        """Waits for every worker. Returns the chief's number, and whether any failed."""
        return number, failed


def sharing(variables: Iterable[Any]) -> Workers:
    if uses_tensorflow():
        from ckptstructs.frameworks.tensorflow.workers import of_strategy

        return of_strategy(variables)
    return Workers()
