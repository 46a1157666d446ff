"""Random operations on a container, beside a plain list or dict."""

import pathlib
import tempfile

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ckptstructs import List, Mapping
from tests.support import (
    Net,
    Variable,
    assert_same,
    built,
    dense,
    entries,
    ones,
    randomised,
    variables,
)

MAKERS = {
    "layer": lambda: built(dense()),
    "variable": lambda: Variable(ones()),
    "nested": lambda: List([built(dense()), Variable(ones())]),
    "empty": Mapping,
}
KINDS = st.sampled_from(sorted(MAKERS))
KEYS = st.sampled_from(["a", "A", "", "a/b", "layers"]) | st.text(max_size=3)
REFUSED = st.sampled_from([None, 1.5, [], {}, "text"])


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.reference = self.plain()
        self.net = Net(self.ours())
        self.kinds = {}

    def make(self, kind):
        entry = MAKERS[kind]()
        self.kinds[id(entry)] = (kind, entry)
        return entry

    def twins(self, held):
        """Fresh entries of the same kinds, shared in the same way."""
        fresh = {id(entry): MAKERS[self.kinds[id(entry)][0]]() for entry in held}
        return [fresh[id(entry)] for entry in held]

    @invariant()
    def agrees_with_the_reference(self):
        ours, plain = list(entries(self.net.parts)), list(entries(self.reference))
        assert [(p, id(e)) for p, e in ours] == [(p, id(e)) for p, e in plain]
        assert len(self.net.parts) == len(self.reference)
        held = {id(variable) for variable in variables(self.reference).values()}
        assert sorted(map(id, self.net.weights)) == sorted(held)

    @precondition(lambda self: variables(self.reference))
    @rule()
    def save_and_load(self):
        target = randomised(Net(self.twin()))
        with tempfile.TemporaryDirectory() as folder:
            path = str(pathlib.Path(folder, "net.weights.h5"))
            randomised(self.net).save_weights(path)
            target.load_weights(path)
        assert_same(self.net, target)


class ListMachine(Machine):
    plain, ours = list, List

    def twin(self):
        return List(self.twins(self.reference))

    @rule(kinds=st.lists(KINDS, max_size=2))
    def extend(self, kinds):
        new = [self.make(kind) for kind in kinds]
        self.net.parts += iter(new)
        self.reference += new

    @precondition(lambda self: self.reference)
    @rule(data=st.data())
    def share(self, data):
        entry = self.reference[data.draw(st.integers(0, len(self.reference) - 1))]
        self.net.parts.append(entry)
        self.reference.append(entry)

    @rule(kind=KINDS, wrong=REFUSED)
    def fail_halfway(self, kind, wrong):
        with pytest.raises(ValueError, match="Cannot add"):
            self.net.parts.extend([self.make(kind), wrong])

    @precondition(lambda self: self.reference)
    @rule(kind=KINDS)
    def replace(self, kind):
        with pytest.raises(TypeError):
            self.net.parts[-1] = self.make(kind)


class MappingMachine(Machine):
    plain, ours = dict, Mapping

    def twin(self):
        twins = self.twins(self.reference.values())
        return Mapping(reversed(list(zip(self.reference, twins, strict=True))))

    @rule(kinds=st.dictionaries(KEYS, KINDS, max_size=3))
    def update(self, kinds):
        new = {key: self.make(kind) for key, kind in kinds.items()}
        if new.keys() & self.reference.keys():
            with pytest.raises(ValueError, match="Cannot replace"):
                self.net.parts.update(new)
        else:
            self.net.parts.update(new)
            self.reference.update(new)

    @precondition(lambda self: self.reference)
    @rule(key=KEYS)
    def share(self, key):
        entry = next(iter(self.reference.values()))
        assert self.net.parts.setdefault(key, entry) is self.reference.setdefault(
            key, entry
        )

    @rule(kind=KINDS, wrong=REFUSED)
    def fail_halfway(self, kind, wrong):
        with pytest.raises(ValueError, match="Cannot add"):
            self.net.parts.update(first=self.make(kind), second=wrong)

    @rule(key=KEYS)
    def delete(self, key):
        with pytest.raises(TypeError):
            del self.net.parts[key]

    @invariant()
    def keeps_the_order(self):
        assert list(self.net.parts) == list(self.reference)


TestList, TestMapping = ListMachine.TestCase, MappingMachine.TestCase
TestList.settings = TestMapping.settings = settings(
    max_examples=12, stateful_step_count=12
)
