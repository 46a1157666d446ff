"""What each node is for, and so what a load does if only one side has it."""

import enum
from typing import NamedTuple


class Role(str, enum.Enum):
    """The values are part of our format. A holder's role covers all that is under it."""

    WEIGHT = "weight"  # A variable, and any holder that has no role of its own.
    ARRAY = "array"  # An array in a plain structure, or a whole list of them.
    LEARNED = "learned"  # A vocabulary, bin boundaries or a hash table.
    GIVEN = "given"  # A vocabulary that its layer's config has too.
    METRIC = "metric"
    OPTIMIZER = "optimizer"
    VALUE = "value"  # Plain data with no arrays, but for a log's scalars.
    OBJECT = "object"  # What an object's own methods give.
    PLACEHOLDER = "placeholder"  # None, or an empty list, dict or set.
    COMPILED = "compiled"  # The optimizer and the loss that `compile` gave a model.
    SEED = "seed"
    RNN_STATE = "rnn_state"
    FIT = "fit"  # What the callback keeps beside the model.
    BOOKKEEPING = "bookkeeping"  # An index into the state, or what follows from it.
    BEYOND_FORMAT = "beyond_format"  # State that the file's format cannot hold.


class Absence(enum.Enum):
    """What a load does about a node that has no counterpart."""

    RAISES = enum.auto()  # Unless `allow_missing` or `allow_unused` is given.
    WARNS = enum.auto()
    IGNORED = enum.auto()


class Rule(NamedTuple):
    only_in_the_root: Absence
    only_in_the_file: Absence


_RAISES, _WARNS, _IGNORED = Absence
RULES = {
    Role.WEIGHT: Rule(_RAISES, _RAISES),
    Role.ARRAY: Rule(_RAISES, _RAISES),
    Role.LEARNED: Rule(_RAISES, _RAISES),
    Role.GIVEN: Rule(_RAISES, _RAISES),
    Role.METRIC: Rule(_RAISES, _RAISES),
    Role.OPTIMIZER: Rule(_RAISES, _IGNORED),
    Role.VALUE: Rule(_RAISES, _IGNORED),
    Role.OBJECT: Rule(_RAISES, _IGNORED),
    Role.PLACEHOLDER: Rule(_IGNORED, _IGNORED),
    Role.COMPILED: Rule(_IGNORED, _IGNORED),
    Role.SEED: Rule(_IGNORED, _IGNORED),
    Role.RNN_STATE: Rule(_IGNORED, _IGNORED),
    Role.FIT: Rule(_IGNORED, _IGNORED),
    Role.BOOKKEEPING: Rule(_IGNORED, _IGNORED),
    Role.BEYOND_FORMAT: Rule(_WARNS, _IGNORED),
}

# What both sides must have. It tells which layer is which.
FIRM = frozenset(role for role, rule in RULES.items() if rule == (_RAISES, _RAISES))
# What a root may have though the file does not.
OPTIONAL = frozenset(
    role for role, rule in RULES.items() if rule.only_in_the_root is not _RAISES
)
PLAIN = frozenset({Role.ARRAY, Role.VALUE, Role.PLACEHOLDER})
