"""What a strict `load_state_dict` brings back, a load does."""

import pytest

from ckptstructs import (
    CheckpointError,
    MismatchError,
    load_weights,
    named_weights,
    save_weights,
)
from ckptstructs.checkpoint import apply
from tests.support import needs_torch

pytestmark = needs_torch
torch = pytest.importorskip("torch")
nn = torch.nn

from tests.adapters.torch import specimens  # noqa: E402
from tests.adapters.torch.specimens import SPECIMENS, plain, used  # noqa: E402

every_kind = pytest.mark.parametrize("name", SPECIMENS)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(apply, "UNDONE_UP_TO_BYTES", 0)
    return request.param


def assert_like_stock(name, source, target):
    make, batch = SPECIMENS[name]
    stock, x = make(), batch()
    stock.load_state_dict(source.state_dict())
    assert plain(target) == plain(stock)
    assert plain(target.eval()(x)) == plain(stock.eval()(x))


def deep(module):
    outer = nn.Module()
    outer.inner = nn.ModuleDict({"part": module})
    return {"parts": [{"outer": outer}], "step": 0}


@every_kind
@pytest.mark.parametrize("hold", [lambda module: module, deep], ids=["root", "deep"])
def test_a_file_does_what_the_state_dict_does(name, hold, size, path):
    source, target = used(name), SPECIMENS[name][0]()
    parameters = list(map(id, target.parameters()))
    load_weights(hold(target), save_weights(hold(source), path))

    assert list(map(id, target.parameters())) == parameters
    assert_like_stock(name, source, target)


@every_kind
def test_a_state_dict_is_a_source(name):
    source, target = used(name), SPECIMENS[name][0]()
    load_weights(target, source.state_dict())

    assert_like_stock(name, source, target)


@every_kind
def test_a_saved_state_dict_loads_into_its_module(name, path):
    source, target = used(name), SPECIMENS[name][0]()
    load_weights({"model": target}, save_weights({"model": source.state_dict()}, path))

    assert_like_stock(name, source, target)


@pytest.mark.parametrize(
    "name", ["batch norm", "LSTM", "tied", "shared", "views", "dtypes"]
)
@pytest.mark.parametrize("is_saved_as_a_dict", [False, True])
def test_a_state_dict_is_a_root(name, is_saved_as_a_dict, path):
    source, target = used(name), SPECIMENS[name][0]()
    save_weights(source.state_dict() if is_saved_as_a_dict else source, path)
    load_weights(target.state_dict(), path)

    assert_like_stock(name, source, target)


@every_kind
def test_a_load_that_fails_last_of_all_changes_nothing(name, path):
    def fail(*_):
        raise InterruptedError

    source, target = (nn.Sequential(m) for m in (used(name), SPECIMENS[name][0]()))
    before = plain(target)
    target.register_load_state_dict_post_hook(fail)

    with pytest.raises((InterruptedError, MismatchError)):
        load_weights(target, save_weights(source, path))
    assert plain(target) == before


def test_a_hook_that_raises_in_a_large_load_says_that_it_is_partly_done(
    monkeypatch, path
):
    monkeypatch.setattr(apply, "UNDONE_UP_TO_BYTES", 0)
    target = specimens.linear()
    target.register_load_state_dict_post_hook(lambda *_: 1 / 0)

    with pytest.raises(CheckpointError, match="partly done: division by zero"):
        load_weights(target, save_weights(specimens.linear(), path))


def test_a_skipped_module_keeps_its_extra_state(path):
    source, target = used("extra state"), SPECIMENS["extra state"][0]()
    load_weights(target, save_weights(source, path), skip="1")

    assert [layer.seen for layer in target] == [source[0].seen, []]


def test_a_hook_does_not_convert_what_is_skipped(path):
    def make():
        return nn.Sequential(
            specimens.transposing(when_saved=False), specimens.linear()
        )

    source, target = make(), make()
    before = plain(target[0])
    load_weights(target, save_weights(source, path), skip="0")

    assert (plain(target[0]), plain(target[1])) == (before, plain(source[1]))


class Nested(nn.ModuleDict):
    def __init__(self):
        super().__init__({name: specimens.linear() for name in "ab"})

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.items()}

    def load_state_dict(self, state):
        for name, part in self.items():
            part.load_state_dict(state[name])


def test_skip_holds_where_a_modules_own_code_loads_its_parts_and_rename_raises(path):
    source, target = Nested(), Nested()
    before = plain(target.a)
    load_weights(target, save_weights(source, path), skip="a")

    assert (plain(target.a), plain(target.b)) == (before, plain(source.b))
    with pytest.raises(MismatchError, match="a/weight cannot be renamed"):
        load_weights(target, path, rename={"a": "b", "b": "a"})


@pytest.mark.parametrize(
    "name", ["extra state", "transposing", "swapping", "hooks both ways"]
)
def test_a_state_dict_as_the_root_gets_what_the_hooks_gave(name, path):
    source, state = used(name), SPECIMENS[name][0]().state_dict()
    if name == "extra state":
        state = used(name).state_dict()
    load_weights(state, save_weights(source, path), allow_unused=True)

    assert plain(state) == plain(source)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.rand(3))
        self.register_buffer("spread", torch.rand(3))


class NewScale(nn.Module):
    """Version 2 has renamed one tensor, and keeps the square of another."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(3))
        self.register_buffer("spread", torch.rand(3))

    def _load_from_state_dict(self, state, prefix, metadata, *arguments):
        if metadata.get("version", 1) < 2 and prefix + "gamma" in state:
            state[prefix + "weight"] = state.pop(prefix + "gamma")
            state[prefix + "spread"] = state[prefix + "spread"] ** 2
        super()._load_from_state_dict(state, prefix, metadata, *arguments)


UPGRADES = {
    "own": (Scale, NewScale),
    "none": (NewScale, NewScale),
    "torch's": (SPECIMENS["older weight norm"][0], SPECIMENS["weight norm"][0]),
}


@pytest.mark.parametrize(("old", "new"), UPGRADES.values(), ids=UPGRADES)
@pytest.mark.parametrize("through", ["file", "state_dict"])
def test_old_keys_are_upgraded(old, new, through, size, path):
    source, stock, target = (nn.Sequential(make()) for make in (old, new, new))
    stock.load_state_dict(source.state_dict())
    given = save_weights(source, path) if through == "file" else source.state_dict()
    report = load_weights(target, given)

    assert plain(target) == plain(stock)
    assert (report.missing, report.unused) == ([], [])


@pytest.mark.parametrize(
    ("saved", "flag", "message"),
    [
        (
            lambda: nn.BatchNorm1d(3, affine=False),
            "missing",
            "missing from the file: +weight, bias",
        ),
        (lambda: specimens.with_tensors(), None, "does not fit"),
        (lambda: nn.BatchNorm1d(4), None, "size mismatch for weight"),
    ],
)
def test_what_a_modules_own_code_does_not_take_does_not_fit(
    saved, flag, message, size, path
):
    target = nn.BatchNorm1d(3)
    target(torch.rand(2, 3))
    before = plain(target)

    with pytest.raises(MismatchError, match=message):
        load_weights(target, save_weights(saved(), path))
    assert plain(target) == before
    if flag:
        assert load_weights(target, path, allow_missing=True).missing == [
            "weight",
            "bias",
        ]


def test_an_unknown_tensor_of_such_a_module_is_unused(size, path):
    source, target = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    source.register_buffer("more", torch.ones(1))
    source(torch.rand(2, 3))

    with pytest.raises(MismatchError, match=r"only in the file: +more"):
        load_weights(target, save_weights(source, path))
    assert plain(target) == plain(nn.BatchNorm1d(3))
    assert load_weights(target, path, allow_unused=True).unused == ["more"]
    assert torch.equal(target.running_mean, source.running_mean)


def checkpointed(module):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
        checkpoint_wrapper,
    )

    return checkpoint_wrapper(module)


WRAPPERS = {
    "none": lambda module: module,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "parallel": nn.DataParallel,
    "checkpointing": checkpointed,
}


@pytest.mark.parametrize("saved_in", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("loaded_in", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_change_no_path(saved_in, loaded_in, path):
    def parts():
        return nn.Sequential(
            specimens.Counting(), nn.BatchNorm1d(6), specimens.Cached()
        )

    def wrapped(module, wrap):
        return wrap(nn.Sequential(*map(wrap, module)))

    source, x = parts(), specimens.rows()
    source(x)
    model = wrapped(source, saved_in)
    assert list(named_weights(model)) == list(named_weights(source))
    for given in (save_weights(model, path), model.state_dict()):
        load_weights(wrapped(target := parts(), loaded_in), given)

        assert plain(target) == plain(source)
        assert torch.equal(target[2].doubled, source[2].doubled)


@pytest.mark.parametrize("name", ["batch norm", "LSTM", "tied", "transformer", "lazy"])
def test_a_module_on_the_meta_device_is_filled_and_not_saved(name, size, path):
    def run(model):
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    source = run(used(name))
    sum(p.sum() for p in source["model"].parameters()).backward()
    source["optimizer"].step()
    save_weights(source, path)
    with torch.device("meta"):
        target = run(SPECIMENS[name][0]())

    with pytest.raises(CheckpointError, match="no values yet"):
        save_weights(target, path)
    load_weights(target, path)

    assert plain(target["optimizer"].state_dict()) == plain(
        source["optimizer"].state_dict()
    )
    assert all(p.requires_grad for p in target["model"].parameters())
    assert_like_stock(name, source["model"], target["model"])


def test_a_buffer_that_would_stay_on_the_meta_device_is_refused(path):
    with torch.device("meta"):
        target = specimens.linear()
        target.register_buffer("table", torch.ones(2), persistent=False)

    with pytest.raises(MismatchError, match="buffer table on the meta device"):
        load_weights(target, save_weights(specimens.linear(), path))
    assert target.weight.is_meta


def test_a_saved_module_can_still_resize_its_buffers(path):
    model = SPECIMENS["observers"][0]()
    save_weights(model, path)
    model[1].activation_post_process.histogram.resize_(10_000)

    assert len(model[1].activation_post_process.histogram) == 10_000


class Folding(nn.Linear):
    def train(self, mode=True):
        self.weight.detach().add_(self.training - mode)
        return super().train(mode)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_layer_that_overrides_train_loads_only_in_its_saved_mode(mode, path):
    source, target = (nn.Sequential(Folding(2, 2), nn.Dropout()) for _ in "ab")
    save_weights(source.train(mode == "train"), path)

    with pytest.raises(
        MismatchError, match=rf"0 was saved in {mode} mode.*Call {mode}\(\)"
    ):
        load_weights(target.train(mode != "train"), path)
    target[0].train(mode == "train")
    load_weights(target, path)

    assert plain(target) == plain(source)
    assert target[1].training == target.training == (mode != "train")


def test_what_a_module_holds_to_train_with_is_saved(path):
    def make(number):
        module = specimens.linear()
        module.parts = {"scaler": torch.amp.GradScaler("cpu", init_scale=number)}
        module.noise = torch.Generator().manual_seed(number)
        return nn.Sequential(module)

    load_weights(target := make(8), save_weights(make(4), path))

    assert (target[0].parts["scaler"].get_scale(), target[0].noise.initial_seed()) == (
        4,
        4,
    )


@pytest.mark.parametrize(
    "name", ["sparse", "subclasses", "dynamic int8", "static int8"]
)
def test_tensors_of_any_kind_come_back_in_a_dict(name, path):
    state = {
        k: v
        for k, v in used(name).state_dict().items()
        if not isinstance(v, torch.dtype)
    }
    target = {
        k: v if "boxed" in k else None
        for k, v in SPECIMENS[name][0]().state_dict().items()
        if k in state
    }
    load_weights(target, save_weights(state, path))

    assert plain(target) == plain(state)


@pytest.fixture(scope="module")
def device():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return "lazy"


def test_a_tensor_comes_back_on_its_device(device, path):
    source = {"last": torch.rand(2).to(device), "log": [torch.rand(2).to(device)]}
    model = specimens.linear().to(device)
    save_weights({**source, "model": model}, path)
    target = {"last": None, "log": [], "model": nn.Linear(6, 6, device="meta")}
    load_weights(target, path)

    found = [target["last"], *target["log"], target["model"].bias]
    assert {tensor.device.type for tensor in found} == {device}
    assert plain(target["log"]) == plain(source["log"])


def test_a_tensor_whose_device_is_absent_comes_to_the_cpu(device, monkeypatch, path):
    from ckptstructs.adapters.torch import devices

    monkeypatch.setattr(devices, "name_of", lambda _: "xpu:7")
    save_weights({"last": torch.ones(2).to(device)}, path)
    load_weights(target := {"last": None}, path)

    assert plain(target["last"]) == plain(torch.ones(2))
