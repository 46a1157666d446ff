"""A neural decision forest on learned features, with a hand-written routing gradient."""

import tempfile

import keras
import numpy as np
import tensorflow as tf

import ckptstructs
from ckptstructs import List, Mapping

DEPTH, FEATURES, CLASSES = 3, 8, 3
NODES, LEAVES = 2**DEPTH - 1, 2**DEPTH

# Whether the way to each leaf turns left, or right, at each node.
LEFT, RIGHT = np.zeros((2, NODES, LEAVES), "float32")
for leaf in range(LEAVES):
    node = NODES + leaf
    while node:
        node, side = divmod(node - 1, 2)
        (RIGHT if side else LEFT)[node, leaf] = 1


def reach(right):
    """The chance of reaching each leaf, given that of turning right at each node."""
    right = right[:, :, None]
    return tf.reduce_prod(1 - LEFT * right - RIGHT * (1 - right), axis=1)


def route(logits, sample):
    """Routes softly or, with `sample`, to one leaf. Both get the soft gradient."""

    @tf.custom_gradient
    def routed(logits):
        right = tf.sigmoid(logits)
        soft = reach(right)

        def gradient(upstream):
            flow = upstream * soft
            return (1 - right) * (flow @ RIGHT.T) - right * (flow @ LEFT.T)

        if not sample:
            return soft, gradient
        return reach(
            tf.cast(tf.random.uniform(tf.shape(right)) < right, "float32")
        ), gradient

    return routed(logits)


def strongest(weights, k):
    """Lets each node look at only its `k` strongest features."""
    least = tf.sort(tf.abs(weights), axis=0)[-k]
    return tf.where(tf.abs(weights) >= least, weights, tf.zeros_like(weights))


def new_tree():
    return Mapping(
        weights=keras.Variable("he_normal", shape=(FEATURES, NODES)),
        thresholds=keras.Variable("zeros", shape=(NODES,)),
        leaves=keras.Variable("random_normal", shape=(LEAVES, CLASSES)),
    )


class Forest(keras.Model):
    def __init__(self, routings):
        super().__init__()
        self.features = keras.layers.Dense(FEATURES, activation="tanh")
        self.routings = list(routings)
        self.trees = List(new_tree() for _ in routings)

    def grow(self, routing):
        self.routings.append(routing)
        self.trees.append(new_tree())

    def call(self, x, training=False):
        x, votes = self.features(x), []
        for tree, routing in zip(self.trees, self.routings, strict=True):
            weights = tree["weights"]
            if routing == "k-feature":
                weights = strongest(weights, k=3)
            logits = x @ weights - tree["thresholds"]
            leaves = route(logits, sample=training and routing == "hard")
            votes.append(leaves @ tf.nn.softmax(tree["leaves"]))
        return tf.reduce_mean(votes, axis=0)


def train(forest, epochs):
    forest.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    forest.fit(x[:600], y[:600], batch_size=64, epochs=epochs, verbose=0)


def accuracy(forest):
    return np.mean(np.argmax(forest(x[600:]), axis=1) == y[600:])


keras.utils.set_random_seed(0)

logits, upstream = tf.random.normal((5, NODES)), tf.random.normal((5, LEAVES))
with tf.GradientTape(persistent=True) as tape:
    tape.watch(logits)
    by_hand, automatic = route(logits, sample=False), reach(tf.sigmoid(logits))
gradients = [tape.gradient(output, logits, upstream) for output in (by_hand, automatic)]
np.testing.assert_allclose(*gradients, atol=1e-6)
print("The hand-written gradient matches autodiff.")

x = np.random.normal(size=(900, 2)).astype("float32")
y = np.digitize(np.linalg.norm(x, axis=1), [0.9, 1.5])  # Three rings.
routings = ["soft", "hard", "k-feature"]
forest = Forest(routings)
train(forest, epochs=15)

with tempfile.TemporaryDirectory() as folder:
    reloaded = Forest(routings)
    reloaded(x)
    ckptstructs.load_weights(
        reloaded, ckptstructs.save_weights(forest, f"{folder}/forest")
    )
print(
    f"Accuracy: {accuracy(forest):.1%}, and after the reload {accuracy(reloaded):.1%}."
)
assert accuracy(reloaded) == accuracy(forest) > 0.85

reloaded.grow("soft")
sapling = reloaded.trees[-1]["leaves"].numpy()
train(reloaded, epochs=10)
assert not np.array_equal(reloaded.trees[-1]["leaves"].numpy(), sapling)
print(f"With a fourth tree: {accuracy(reloaded):.1%}.")
assert accuracy(reloaded) > 0.85
