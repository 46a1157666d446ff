"""Matching for files that have no object graph: one module for each scheme."""

from ckptstructs.graph.schemes import Scheme
from ckptstructs.matching.foreign.by_class import Keras3Match
from ckptstructs.matching.foreign.by_path import OwnPathsMatch, PathsMatch
from ckptstructs.matching.foreign.by_scope import Keras2Match, ScopesMatch
from ckptstructs.matching.match import Match

MATCHES: dict[Scheme, type[Match]] = {
    Scheme.OBJECTS: Match,
    Scheme.KERAS_2: Keras2Match,
    Scheme.KERAS_3: Keras3Match,
    Scheme.SCOPES: ScopesMatch,
    Scheme.PATHS: PathsMatch,
    Scheme.OWN_PATHS: OwnPathsMatch,
}
