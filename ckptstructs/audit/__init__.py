"""`audit`: the state in a model that Keras would fail to train, drop, or swap."""

from ckptstructs.audit.checks import audit

__all__ = ["audit"]
