"""State that is read by `tf.gather` and written by scatter, in a run that is resumed.

An agent stores episodes in a replay memory, embeds what it samples from there, and sends
each row to one of several experts.
"""

import tempfile

import keras
import numpy as np
import tensorflow as tf

from ckptstructs import CheckpointManager, List, Mapping

CAPACITY, EPISODE, WIDTH = 20, 6, 4
VOCABULARIES = (50, 7)


class ReplayMemory(keras.Layer):
    """A ring of the latest transitions."""

    def __init__(self):
        super().__init__()
        self.buffers = Mapping(
            ids=tf.Variable(tf.zeros((CAPACITY, 2), "int32"), trainable=False),
            reward=tf.Variable(tf.zeros((CAPACITY, 1)), trainable=False),
        )
        self.written = self.add_weight(shape=(), dtype="int32", trainable=False)

    def add(self, episode):
        rows = (self.written + tf.range(EPISODE)) % CAPACITY
        for name, buffer in self.buffers.items():
            buffer.scatter_nd_update(rows[:, None], episode[name])
        self.written.assign_add(EPISODE)

    def sample(self, rows):
        return {name: tf.gather(buffer, rows) for name, buffer in self.buffers.items()}


def new_expert():
    """Each expert scores rows itself, so a new one changes no other weight's shape."""
    expert = Mapping(gate=keras.layers.Dense(1), value=keras.layers.Dense(1))
    for layer in expert.values():
        layer.build((None, WIDTH))
    return expert


class Agent(keras.Model):
    def __init__(self):
        super().__init__()
        self.memory = ReplayMemory()
        self.tables = List(
            tf.Variable(tf.random.normal((n, WIDTH))) for n in VOCABULARIES
        )
        self.experts = List(new_expert() for _ in range(3))

    def call(self, ids):
        x = tf.add_n(
            [tf.gather(table, ids[:, n]) for n, table in enumerate(self.tables)]
        )
        shares = tf.nn.softmax(tf.concat([e["gate"](x) for e in self.experts], 1))
        choices = tf.argmax(shares, 1)
        output = tf.zeros_like(x[:, :1])
        for index, expert in enumerate(self.experts):
            rows = tf.where(choices == index)
            values = expert["value"](tf.gather_nd(x, rows))
            output = tf.tensor_scatter_nd_update(output, rows, values)
        return output * tf.reduce_max(shares, 1, keepdims=True)


def numpy_output(agent, ids):
    def apply(layer, x):
        return x @ layer.kernel.numpy() + layer.bias.numpy()

    x = sum(table.numpy()[ids[:, n]] for n, table in enumerate(agent.tables))
    scores = np.exp(np.hstack([apply(e["gate"], x) for e in agent.experts]))
    values = np.hstack([apply(e["value"], x) for e in agent.experts])
    chosen = np.take_along_axis(values, scores.argmax(1)[:, None], 1)
    return chosen * scores.max(1, keepdims=True) / scores.sum(1, keepdims=True)


def episode(step):
    ids = np.random.default_rng(step).integers(VOCABULARIES, size=(EPISODE, 2))
    return {"ids": ids.astype("int32"), "reward": np.float32(ids[:, 1:] % 2)}


def learn(agent, optimizer, step):
    agent.memory.add(episode(step))
    filled = min(step * EPISODE, CAPACITY)
    batch = agent.memory.sample(np.random.default_rng(step).integers(filled, size=16))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(agent(batch["ids"]) - batch["reward"]))
    gradients = tape.gradient(loss, agent.trainable_weights)
    assert sum(isinstance(g, tf.IndexedSlices) for g in gradients) == len(agent.tables)
    optimizer.apply(gradients, agent.trainable_weights)


def run(folder, until, seed):
    """Trains up to a step, from wherever the folder's last run ended."""
    keras.utils.set_random_seed(seed)
    agent, optimizer = Agent(), keras.optimizers.Adam(0.05)
    manager = CheckpointManager({"agent": agent, "optimizer": optimizer}, folder)
    for step in range((manager.restore() or 0) + 1, until + 1):
        learn(agent, optimizer, step)
        manager.save(step)
    return agent


with tempfile.TemporaryDirectory() as folder:
    whole = run(f"{folder}/whole", until=8, seed=0)
    run(f"{folder}/resumed", until=5, seed=0)
    resumed = run(f"{folder}/resumed", until=8, seed=1)
    grown = run(f"{folder}/resumed", until=8, seed=2)

for ours, theirs in zip(resumed.get_weights(), whole.get_weights(), strict=True):
    np.testing.assert_array_equal(ours, theirs)
print("The resumed run equals the uninterrupted one.")

everything = resumed.memory.sample(
    np.arange(8 * EPISODE - CAPACITY, 8 * EPISODE) % CAPACITY
)
for name, rows in everything.items():
    history = np.concatenate([episode(step)[name] for step in range(1, 9)])
    np.testing.assert_array_equal(rows, history[-CAPACITY:])
print("The memory holds the rows that NumPy says it should.")

grown.experts.append(new_expert())
grown.experts[-1]["gate"].bias.assign([2.0])  # So that it is sent some rows.
before = grown.experts[-1]["value"].kernel.numpy()
learn(grown, keras.optimizers.Adam(0.05), step=9)
assert not np.array_equal(grown.experts[-1]["value"].kernel.numpy(), before)

ids = everything["ids"].numpy()
for agent in (resumed, grown):
    np.testing.assert_allclose(agent(ids), numpy_output(agent, ids), atol=1e-5)
    print(f"NumPy gives the same outputs with {len(agent.experts)} experts.")
