"""How one layer of torch's LSTM, GRU or RNN makes the weights of a Keras cell."""

from collections.abc import Mapping

from ckptstructs.layouts.steps import Source

ROLES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
KERNELS = {"kernel": "weight_ih", "recurrent_kernel": "weight_hh"}
# torch's GRU has its reset gate first, and Keras's its update gate. The LSTMs agree.
_GATES_OF_A_GRU = ("reorder", 1, (1, 0, 2))


def sources(keys: Mapping[str, str], *, is_gru: bool) -> dict[str, Source]:
    """The source of each of a cell's weights. `keys` are by role, and may lack the biases."""
    gates = (_GATES_OF_A_GRU,) if is_gru else ()
    found = {
        name: Source((keys[role],), (("transpose", (1, 0)), *gates))
        for name, role in KERNELS.items()
    }
    if "bias_ih" in keys:
        # In a GRU, the reset gate comes between the two biases.
        join = ("stack",) if is_gru else ("sum",)
        found["bias"] = Source((keys["bias_ih"], keys["bias_hh"]), (join, *gates))
    return found
