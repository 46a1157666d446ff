"""Fails, by name, when something private that the adapters use has moved.

Private imports fail by themselves. Attributes that are only written, or only skipped,
would otherwise fail silently.
"""

import ast
import importlib
import importlib.util
import inspect
import pathlib
import re

import pytest

from ckptstructs import List, load_weights, save_weights
from ckptstructs.adapters import generators
from ckptstructs.adapters.keras import (
    callback_lists,
    callback_states,
    fit_loop,
    indexed_data,
    running_values,
)
from ckptstructs.adapters.keras.layer_nodes import CONTAINERS, LAYERS, METRICS, SEEDS
from ckptstructs.adapters.keras.optimizer_nodes import OPTIMIZERS
from ckptstructs.adapters.keras.variables import VARIABLES
from ckptstructs.live.handlers import handler_for, tracked_parts
from tests.optional import HAS_TENSORFLOW, tf
from tests.support import (
    BACKEND,
    KERAS_3,
    KERAS_PACKAGE,
    ON_TENSORFLOW,
    REPOSITORY,
    Net,
    X,
    assert_same,
    built,
    dense,
    fit,
    keras,
    needs_jax,
    needs_keras_2,
    needs_keras_3,
    needs_tensorflow,
    randomised,
)
from tests.training.test_resuming import SHUFFLES, InOrder

pytestmark = pytest.mark.stack


def fitted():
    net = built(Net(dense()))
    fit(net, "adam", metrics=["mae"])
    return net


def variable_in_a_graph():
    with tf.Graph().as_default():
        return tf.Variable(1.0)


def module_with_a_variable():
    module = tf.Module()
    module.variable = tf.Variable(1.0)
    return module


USED = {
    "layer": (
        lambda: built(dense()),
        ["_trainable", "_flatten_layers", "_metrics"]
        + (
            [
                *("_layers", "_trainable_variables", "_non_trainable_variables"),
                *("_seed_generators", "_open_name_scope", "_obj_type"),
            ]
            if KERAS_3
            else [
                *("_self_tracked_trackables", "_trainable_weights", "_updates"),
                *("_non_trainable_weights", "_flatten_modules", "_update_trackables"),
                "_name",
            ]
        ),
    ),
    "model": (
        fitted,
        ["_compile_config", "_initial_epoch" if KERAS_3 else "_training_state"],
    ),
    "functional model": (
        lambda: keras.Model(x := keras.Input((3,)), dense()(x)),
        ["_nodes_by_depth", "_inbound_nodes"]
        + (
            [
                "_inputs_struct",
                "_outputs_struct",
                "_operations",
                "_operations_by_depth",
                "_nodes",
            ]
            if KERAS_3
            else ["_nested_inputs", "_nested_outputs"]
        ),
    ),
    "symbolic tensor": (lambda: keras.Input((3,)), ["_keras_history"]),
    "optimizer": (
        lambda: fitted().optimizer,
        ["_variables", "_momentums", "_velocities", "_learning_rate"]
        + (
            ["_trainable_variables", "_tracker"]
            if KERAS_3
            else ["_index_dict", "_built"]
        ),
    ),
    "variable": (
        lambda: tf.Variable(1.0),
        [
            "_handle",
            "_dtype",
            "_unique_id",
            "_in_graph_mode",
            "_trainable",
            "_distribute_strategy",
        ],
    ),
    "tensor": (lambda: tf.ones(1), ["_numpy", "_numpy_internal", "_datatype_enum"]),
    "variable in a graph": (variable_in_a_graph, ["_is_initialized_op"]),
    "dtype": (lambda: tf.as_dtype("float32"), ["_type_enum"]),
    "lookup": (
        keras.layers.StringLookup,
        [
            *("_frozen_vocab_size", "_has_input_vocabulary", "_token_start_index"),
            *("_lookup_table_from_tokens", "_uninitialized_lookup_table"),
        ],
    ),
    "strategy": (
        lambda: tf.distribute.get_strategy().extended,
        ["_in_multi_worker_mode"],
    ),
}
if BACKEND == "jax":
    USED["array"] = (lambda: keras.Variable(1.0).value, ["_committed"])
    USED["job"] = (
        lambda: importlib.import_module("jax._src.distributed").global_state,
        ["client", "num_processes", "process_id"],
    )
    USED["trained model"] = (fitted, ["_jax_state", "jax_state_sync"])
if BACKEND == "torch":
    USED["module"] = (
        lambda: importlib.import_module("torch").nn.Module(),
        [
            "_modules",
            "_parameters",
            "_buffers",
            "_non_persistent_buffers_set",
            "_forward_hooks",
            "_load_state_dict_pre_hooks",
            "_load_state_dict_post_hooks",
            "_load_from_state_dict",
        ],
    )
    USED["job"] = (
        lambda: importlib.import_module("torch.distributed.distributed_c10d"),
        ["_get_default_store"],
    )
    USED["torch layer"] = (
        lambda: built(dense()),
        ["_torch_params", "_track_variables"],
    )
    USED["DTensor"] = (
        lambda: importlib.import_module("torch.distributed.tensor").DTensor,
        ["_local_tensor"],
    )
if importlib.util.find_spec("transformers"):
    USED["pretrained model"] = (
        lambda: importlib.import_module("transformers").PreTrainedModel,
        ["_keys_to_ignore_on_load_unexpected"],
    )
if HAS_TENSORFLOW:
    USED["context"] = (
        lambda: importlib.import_module("tensorflow.python.eager.context").context(),
        ["_collective_ops_server_def", "coordination_service", "set_config_key_value"],
    )
    USED["eager errors"] = (
        lambda: importlib.import_module("tensorflow.python.eager.core"),
        ["_NotOkStatusException", "_status_to_exception"],
    )
    USED["trackable"] = (
        module_with_a_variable,
        [
            *("_track_trackable", "_delete_tracking", "_maybe_initialize_trackable"),
            *("_trackable_children", "_lookup_dependency", "_deferred_dependencies"),
            *("_self_unconditional_deferred_dependencies", "_self_setattr_tracking"),
        ],
    )
    USED["table"] = (
        lambda: tf.lookup.experimental.MutableHashTable("int64", "int64", 0),
        [
            "_serialize_to_tensors",
            "_restore_from_tensors",
            "_gather_saveables_for_checkpoint",
        ],
    )
    USED["text"] = (keras.layers.TextVectorization, ["_lookup_layer"])
    USED["iterator"] = (lambda: iter(tf.data.Dataset.range(1)), ["_iterator_resource"])
    USED["NumPy iterator"] = (
        lambda: tf.data.Dataset.range(1).as_numpy_iterator(),
        ["_iterator"],
    )
    USED["feature space"] = (
        lambda: keras.utils.FeatureSpace({"x": "float"}),
        ["_is_adapted", "_list_adaptable_preprocessors"],
    )
if not KERAS_3:
    USED["legacy optimizer"] = (
        keras.optimizers.legacy.Adam,
        ["_create_slots", "_create_all_weights", "_hyper"],
    )
    USED["compiled model"] = (fitted, ["_is_compiled"])
    USED["list wrapper"] = (lambda: fitted().optimizer._variables, ["_storage"])
    USED["RNN"] = (lambda: keras.layers.SimpleRNN(3), ["_states"])
    USED["input"] = (lambda: keras.layers.InputLayer((3,)), ["_batch_input_shape"])
if BACKEND == "torch":
    USED["torch tensor"] = (
        lambda: importlib.import_module("torch").zeros(1),
        ["_version", "_base", "_use_count", "_indices", "_values"],
    )
    torch = importlib.import_module("torch")
    USED["torch"] = (
        lambda: torch,
        [
            "_C",
            "_make_per_tensor_quantized_tensor",
            "_make_per_channel_quantized_tensor",
        ],
    )
    USED["torch's core"] = (lambda: torch._C, ["_swap_tensor_impl"])
    USED["state_dict"] = (lambda: torch.nn.ReLU().state_dict(), ["_metadata"])
    USED["packed weights"] = (lambda: torch.ScriptObject, ["_type"])
    USED["torch optimizer"] = (
        lambda: torch.optim.SGD([torch.zeros(1)]),
        ["_optimizer_step_post_hooks"],
    )
    USED["one cycle"] = (
        lambda: torch.optim.lr_scheduler.OneCycleLR(USED["torch optimizer"][0](), 1, 9),
        ["_schedule_phases", "_step_count"],
    )
    USED["chained schedulers"] = (
        lambda: torch.optim.lr_scheduler.ChainedScheduler(
            [torch.optim.lr_scheduler.ConstantLR(USED["torch optimizer"][0]())]
        ),
        ["_schedulers"],
    )
if KERAS_3:
    USED["saver"] = (
        lambda: importlib.import_module("keras.src.saving.saving_lib"),
        ["_walk_saveable", "_save_container_state"],
    )
    USED["sequential"] = (lambda: built(keras.Sequential([dense()])), ["_functional"])
    if hasattr(keras.Variable, "_initialize_with_initializer"):
        USED["variable that can wait"] = (
            lambda: keras.Variable(1.0),
            ["_initialize_with_initializer", "_convert_to_tensor", "_maybe_autocast"]
            + ["_initialize_layout", "_layout"] * (BACKEND == "jax"),
        )
    USED["own layer"] = (keras.layers.Layer, ["_auto_config"])
    USED["attention"] = (
        lambda: (made := keras.layers.MultiHeadAttention(1, 1), made(X[None], X[None]))[
            0
        ],
        ["_query_dense", "_key_dense", "_value_dense", "_output_dense"],
    )
    USED["keras variable"] = (
        lambda: keras.Variable(1.0),
        [
            "_value",
            "_shape",
            "_dtype",
            "_constraint",
            "_initialize",
            "_direct_assign",
            "_deferred_initialize",
        ],
    )


@pytest.mark.parametrize(("make", "names"), USED.values(), ids=USED)
def test_attributes(make, names):
    owner = make()

    assert [name for name in names if not hasattr(owner, name)] == []


def test_every_private_name_in_the_adapters_is_named_in_this_file():
    used, own = set(), set()
    for folder in ("adapters", "containers"):
        for file in (REPOSITORY / "ckptstructs" / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                match node:
                    case ast.Attribute(ast.Name("self"), name, ast.Store()):
                        own.add(name)
                    case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name):
                        own.add(name)
                    case ast.JoinedStr(parts):  # Halves of names.
                        own.update(getattr(part, "value", None) for part in parts)
                    case ast.Attribute(attr=name) | ast.Constant(str(name)):
                        used.add(name)
    of_python = {"_replace", "_make", "_fields", "_field_defaults", "_getframe"}
    ours_in_text = {"_ckptstructs_exempt", "_last_look", "_load_failure", "_module"}
    ours_in_text |= {"_check_version", "_extra_state", "_reverse", "_shape"}
    ours_in_text |= {"_put_off", "_put_off_by"}
    ours_in_text |= {"_raw_variables", "_suffixes", "_non", "_self_", "_incoming"}
    private = {name for name in used - own if re.fullmatch(r"_[a-zA-Z]\w*", name)}

    tested = set(re.findall(r"\w+", pathlib.Path(__file__).read_text()))
    assert private - of_python - ours_in_text <= tested
    assert len(private) > 80


@needs_keras_3
def test_an_optimizer_counts_batches_and_not_updates():
    net = built(Net(dense()))
    net.compile(keras.optimizers.SGD(gradient_accumulation_steps=4), "mse")
    net.fit(X, X, batch_size=1, verbose=0)

    assert running_values.iterations(net) == len(X), "it is kept in `_iterations`"


@needs_keras_2
def test_what_keras_2_sets_on_a_layer_that_it_exports():
    source = inspect.getsource(
        importlib.import_module(f"{KERAS_PACKAGE}.src.saving.legacy.saved_model.load")
    )

    assert "._serialized_attributes =" in source


@pytest.mark.skipif(not ON_TENSORFLOW, reason="TensorFlow backend")
def test_a_container_has_all_the_tracking_state_of_a_trackable():
    names = {n for n in vars(module_with_a_variable()) if n.startswith("_self_")}

    assert names <= vars(List()).keys()


@needs_jax
@pytest.mark.parametrize("is_private", [True, False])
def test_jax_puts_arrays_alike_by_its_private_way_and_its_public_one(
    is_private, monkeypatch, path
):
    from ckptstructs.adapters.jax import arrays as jax

    assert jax._put_directly
    if not is_private:
        monkeypatch.setattr(jax, "_put_directly", None)
    source, target = (randomised(dense()) for _ in "ab")
    place = jax._devices_of(target.kernel.value)
    load_weights(target, save_weights(source, path))

    assert_same(source, target)
    assert jax._devices_of(target.kernel.value) == place


@needs_tensorflow
@pytest.mark.parametrize("is_private", [True, False])
def test_tensorflow_moves_values_alike_by_its_private_way_and_its_public_one(
    is_private, monkeypatch, path
):
    from ckptstructs.adapters.tensorflow import ops

    assert ops.HAS_SHORTCUTS
    monkeypatch.setattr(ops, "HAS_SHORTCUTS", is_private)
    source, target = (randomised(dense()) for _ in "ab")
    load_weights(target, save_weights(source, path))

    assert_same(source, target)


@needs_tensorflow
def test_new_values_are_made_here_whatever_task_is_the_default():
    from ckptstructs.adapters.tensorflow import eager

    with tf.device("/job:worker/replica:0/task:1"), eager._on_cpu():
        assert "/job:localhost/" in tf.zeros(1).device


def test_the_loop_of_fit_is_in_reach():
    found = {}

    class Look(keras.callbacks.Callback):
        def set_model(self, model):
            super().set_model(model)
            self.listed = callback_lists.of_caller()

        def on_train_begin(self, logs=None):
            loop = fit_loop.of_caller(self.model, self.listed)
            found.update(vars(loop), can_skip=loop.can_skip, is_in=loop.frame_test())
            assert found["is_in"](inspect.currentframe())

    net = built(Net(dense()))
    net.compile("sgd", "mse")
    net.fit(X, X, validation_data=(X, X), verbose=0, callbacks=[Look()])

    assert found["can_skip"]
    assert found["validates"]
    assert found["given"].keys() == set(fit_loop._OF_THE_DATA)
    assert not found["is_in"](inspect.currentframe())
    assert not KERAS_3 or hasattr(net, "_symbolic_build")
    listed = found["callback_list"]
    for name in ("_futures", "_flush_futures"):
        assert hasattr(listed, name) == hasattr(listed, "_async_dispatch")
    data = found["_data"]
    if not KERAS_3:
        assert hasattr(data, "_adapter")
    elif hasattr(data, "__next__"):  # Older versions keep no iterator to finish.
        assert hasattr(data, "_enumerate_iterator")
        assert hasattr(data, "_epoch_iterator")


@pytest.mark.skipif(not SHUFFLES, reason="older versions read each batch")
@pytest.mark.parametrize("make", [lambda: (X, X), lambda: (InOrder(workers=2),)])
def test_indexed_data_is_in_reach(make):
    class Look(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            frames = callback_lists.stack(inspect.currentframe())
            [names] = [f.f_locals for f in frames if f.f_code.co_name == "fit"]
            found.append(names["epoch_iterator"])

    net, found = built(Net(dense())), []
    net.compile("sgd", "mse")
    net.fit(*make(), verbose=0, callbacks=[Look()])
    [data] = found

    assert indexed_data.can_skip(data)
    assert {"_current_iterator", "_steps_seen", "_num_batches"} <= vars(data).keys()
    for owner in (data, data.data_adapter):
        assert hasattr(owner, "_get_iterator")
    if enqueuer := getattr(data.data_adapter, "enqueuer", None):
        assert hasattr(enqueuer, "_send_py_dataset")
    elif ON_TENSORFLOW:
        gather = indexed_data._gather_of(data)
        assert gather._map_func._func.__name__ == "grab_batch"
        assert type(gather._input_dataset).__name__ == "_ZipDataset"
        assert data._distributed_dataset is not None


def test_keras_callbacks_keep_their_state_where_we_look():
    made = [
        keras.callbacks.EarlyStopping("loss"),
        keras.callbacks.ReduceLROnPlateau("loss"),
        keras.callbacks.ModelCheckpoint("a.keras", "loss", save_best_only=True),
    ]
    for callback in made:
        callback.set_model(fitted())
        callback.on_train_begin()
        assert callback.monitor_op or callback._set_monitor_op() or callback.monitor_op

    states = callback_states.read(made, skip_frozen=False)
    assert (
        list(map(tuple, states.values())) == [*callback_states._ATTRIBUTES.values()][:3]
    )
    board = inspect.getsource(keras.callbacks.TensorBoard)
    assert "_global_train_batch" in board
    assert "_global_test_batch" in board or "_train_step" in board
    if KERAS_3:
        for name in ("_ema_weights_in_model", "_finalize_ema_values"):
            assert hasattr(keras.callbacks.SwapEMAWeights(), name)


@needs_keras_3
def test_the_global_seed_generator_is_the_one_that_keras_draws_from():
    keras.random.normal(())
    states, drawn = generators.global_states(), float(keras.random.normal(()))
    generators.set_global_states(states)

    assert states["keras"] is not None
    assert float(keras.random.normal(())) == drawn


def test_keras_classes_are_known_by_name():
    made = [keras.layers.Layer(), keras.metrics.Mean(), keras.optimizers.SGD(), List()]
    expected = [LAYERS, METRICS, OPTIMIZERS, CONTAINERS]
    if KERAS_3:
        made += [keras.Variable(1.0), keras.random.SeedGenerator()]
        expected += [VARIABLES, SEEDS]

    assert list(map(handler_for, made)) == expected


@needs_keras_3
def test_no_bookkeeping_of_a_used_model_passes_for_state():
    net = fitted()
    net.predict(X, verbose=0)
    net.evaluate(X, X, verbose=0)

    assert [name for name, _ in tracked_parts(net)] == ["parts", "optimizer"]
    assert [name for name, _ in tracked_parts(net.parts)] == ["kernel", "bias"]


@needs_keras_3
@pytest.mark.skipif(not ON_TENSORFLOW, reason="TensorFlow backend")
def test_a_raw_variables_path_is_its_key():
    items = List([tf.Variable(1.0)])

    assert items.weights[0].path == f"{items.name}/key_0"


@pytest.mark.skipif(not ON_TENSORFLOW, reason="TensorFlow backend")
def test_a_pipeline_shows_the_arrays_that_it_starts_from():
    [source] = tf.data.Dataset.from_tensor_slices(X).batch(2)._inputs()

    assert [tensor.shape for tensor in source._tensors] == [X.shape]


@needs_keras_3
@pytest.mark.skipif(not ON_TENSORFLOW, reason="TensorFlow backend")
def test_an_optimizer_asks_for_a_variables_tensor_to_make_its_key():
    assert ".value" in inspect.getsource(keras.optimizers.Adam._var_key)
