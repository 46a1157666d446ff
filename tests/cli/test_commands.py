import html
import importlib.metadata
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from ckptstructs import dot_graph_from_checkpoint, save_weights
from ckptstructs.cli.main import main
from tests.optional import tf
from tests.support import (
    KERAS_3,
    OLD_CHECKPOINTS,
    REPOSITORY,
    dense,
    keras,
    needs_keras_2,
    python,
)

needs_dot = pytest.mark.skipif(
    not shutil.which("dot"), reason="Graphviz is not installed"
)
MARKUP = [
    "[bold]x[/bold]",
    ":smile:",
    '"; a -> b; "',
    "<b>&amp;</b>",
    "\\N",
    "\x1b[2J\n",
]


@pytest.fixture
def save(tmp_path):
    def save(name="w", /, **arrays):
        return save_weights(tf.nest.map_structure(tf.Variable, arrays), tmp_path / name)

    return save


def zeros(*shape):
    return np.zeros(shape, "float32")


@pytest.mark.stack
def test_inspect_folds_repeats_and_totals_them(run, save):
    path = save(blocks=[{"w": zeros(2, 3)} for _ in range(12)], a=zeros(5), b=zeros(5))

    assert run("inspect", path).splitlines() == [
        "path               shape   dtype    values   size",
        "blocks                                  72  288 B",
        "└─ 0 .. 11 (12 x)                       72  288 B",
        "   └─ w            (2, 3)  float32       6   24 B",
        "a                  (5,)    float32       5   20 B",
        "b                  (5,)    float32       5   20 B",
        "14 tensors, 82 values, 328 B",
    ]
    assert len(run("inspect", path, "--depth", 1).splitlines()) == 5
    filtered = run("inspect", path, "--filter", "ks/1*/w", "--json")
    assert [t["path"] for t in filtered["tensors"]] == [
        f"blocks/{n}/w" for n in (1, 10, 11)
    ]
    assert "No path contains" in run("inspect", path, "--filter", "z", code=2)


def test_statistics(run, save):
    half = tf.constant([1, 3], tf.bfloat16)
    path = save(
        a=np.array([1, np.nan, 4]), b=np.array([-np.inf]), c=zeros(0), d="text", e=half
    )

    tensors = run("inspect", path, "--stats", "--json")["tensors"]
    assert [
        [t.get(name) for name in ("min", "max", "mean", "nans")] for t in tensors
    ] == [
        [1, 4, 2.5, 1],
        ["-inf", "-inf", "-inf", 0],
        [None, None, None, 0],
        [None] * 4,
        [1, 3, 2, 0],
    ]
    assert run("inspect", path, "--stats").splitlines()[1].split()[-4:] == [
        "1",
        "4",
        "2.5",
        "1",
    ]


def test_diff(run, save):
    both = {"same": np.array([np.nan, np.inf]), "words": "é"}
    a = save(
        "a", **both, old=1.0, grown=zeros(2), w=np.array([1.0, 100]), n=np.int64(2**60)
    )
    b = save(
        "b",
        **both,
        new=1.0,
        grown=zeros(3),
        w=np.array([1.0, 101]),
        n=np.int64(2**60 + 1),
    )

    assert run("diff", a, b, code=1).splitlines() == [
        "added     new    float32 ()",
        "removed   old    float32 ()",
        "reshaped  grown  (2,) to (3,)",
        "changed   w      1 of 2 values, by up to 1",
        "changed   n      1 of 1 value, by up to 1",
        "1 added, 1 removed, 1 reshaped, 2 changed, 2 the same",
    ]
    assert run("diff", a, a) == "6 the same\n"
    for option, near, far in (("--atol", 1, 0.9), ("--rtol", 0.01, 0.009)):
        assert not run("diff", a, b, option, near, "--json", code=1)["changed"]
        assert (
            run("diff", a, b, option, far, "--json", code=1)["changed"][0]["path"]
            == "w"
        )


@pytest.mark.parametrize(
    ("other", "detail"),
    [
        (np.float32("nan"), "to or from NaN"),
        (np.float64(1), "float32 to float64"),
        ("1", "to string"),
    ],
)
def test_no_tolerance_hides_a_nan_or_a_type(other, detail, run, save):
    assert detail in run(
        "diff", save("a", w=1.0), save("b", w=other), "--atol", "inf", code=1
    )


def test_diff_sees_through_made_up_layer_names(run, tmp_path):
    for name in "ab":
        layers = [dense(kernel_initializer="ones") for _ in range(2)]
        layers.insert(1, keras.layers.Dropout(0.5, seed=1))
        save_weights(keras.Sequential([keras.Input((3,)), *layers]), tmp_path / name)

    assert run("diff", tmp_path / "a", tmp_path / "b") == f"{4 + KERAS_3} the same\n"


@needs_keras_2
def test_diff_sees_through_the_names_that_an_old_file_lacks(run, tmp_path):
    inner = keras.Sequential([keras.Input((3,)), dense()])
    model = keras.Sequential([keras.Input((3,)), inner, dense()])
    model.save_weights(str(tmp_path / "a"))
    save_weights(model, tmp_path / "b")

    assert run("diff", tmp_path / "a", tmp_path / "b") == "4 the same\n"


@pytest.mark.stack
def test_verify_names_each_damaged_tensor(run, save, tmp_path):
    marks = {key: np.uint8([ord(key)] * 40) for key in "XYZ"}
    path = save(**marks, w=np.array([np.nan, np.inf, np.inf]))
    assert run("verify", path) == "4 tensors: all intact\n"
    assert "w  1 NaN, 2 infinite" in run("verify", path, "--finite", code=1)
    [file] = tmp_path.glob("*.data-*")
    file.write_bytes(
        file.read_bytes().replace(b"X" * 40, bytes(40)).replace(b"Z" * 40, bytes(40))
    )

    found = run("verify", path, "--json", code=1)
    assert (found["ok"], [entry["path"] for entry in found["damaged"]]) == (
        False,
        ["X", "Z"],
    )
    assert run("inspect", path).endswith("4 tensors, 123 values, 144 B\n")
    assert "X cannot be read" in run("diff", path, path, code=1)
    os.truncate(f"{path}.index", 9)
    assert "w.index cannot be read" in run("verify", path, code=1)


def test_other_peoples_checkpoints(run, tmp_path):
    names = ["dense/kernel", "dense/kernel/Adam", "global_step"]
    tf.raw_ops.SaveV2(
        prefix=f"{tmp_path}/v1",
        tensor_names=names,
        shape_and_slices=[""] * 3,
        tensors=[1.0, 2.0, 3],
    )
    tf.train.Checkpoint(data=iter(tf.data.Dataset.range(3))).write(
        f"{tmp_path}/iterator"
    )
    assert [
        t["path"] for t in run("inspect", tmp_path / "v1", "--json")["tensors"]
    ] == names

    for path in (tmp_path / "v1", tmp_path / "iterator", *OLD_CHECKPOINTS.iterdir()):
        count = run("inspect", path, "--stats", "--json")["totals"]["tensors"]
        assert run("verify", path, "--finite", "--json")["tensors"] == count > 0
        compared = run("diff", path, path, "--json")
        assert compared["same"] + compared["not_compared"] == count
        assert run("graph", path) == dot_graph_from_checkpoint(path)


def test_the_version_is_that_of_the_installed_package(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])

    installed = importlib.metadata.version("ckptstructs")
    assert capsys.readouterr().out == f"ckptstructs {installed}\n"


def test_keys_stay_text_in_the_terminal(run, save):
    path, other = save(**dict.fromkeys(MARKUP, np.nan)), save("other", w=1.0)

    for text in (
        run("inspect", path),
        run("diff", path, other, code=1),
        run("verify", path, "--finite", code=1),
    ):
        assert "\x1b" not in text
        assert all(
            key in text for key in ("[bold]x[\\/bold]", ":smile:", "\\u001b[2J\\u000a")
        )


@needs_dot
def test_keys_stay_text_in_a_picture(run, save, tmp_path):
    path = save(**dict.fromkeys(MARKUP, 1.0))
    for name in ("x.svg", "x.png"):
        run("graph", path, "-o", tmp_path / name)

    drawn = (tmp_path / "x.svg").read_text()
    assert drawn.count('class="edge"') == len(MARKUP)
    assert all(f">{key}</text>" in html.unescape(drawn) for key in MARKUP[:-1])
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")


def test_bad_input_gets_one_line(run, save, tmp_path, monkeypatch):
    path = save(w=1.0)
    (tmp_path / "notes.txt").write_text("hello")
    monkeypatch.setenv("PATH", "")

    for arguments, message in [
        (["inspect", tmp_path / "none"], "No such checkpoint"),
        (["verify", tmp_path / "notes.txt"], "not a TensorFlow checkpoint"),
        (["graph", path, "-o", "x.bmp"], "end it in"),
        (["graph", path, "-o", tmp_path / "no" / "x.dot"], "No such file"),
        (["graph", path, "-o", tmp_path / "x.svg"], "Install Graphviz"),
    ]:
        [line] = run(*arguments, code=2).splitlines()
        assert message in line


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["diff", "a"],
        ["inspect", "a", "--depth=0"],
        ["diff", "a", "b", "--atol=nan"],
    ],
)
def test_a_wrong_call(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


@pytest.mark.stack
def test_a_pipe_gets_the_output_and_no_logging(save):
    environment = {"PYTHONIOENCODING": "ascii", "PYTHONPATH": str(REPOSITORY)}
    command = [sys.executable, "-m", "ckptstructs", "inspect", save(é={"w": 1.0})]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)

    assert (done.returncode, done.stderr) == (0, "")
    assert [line.split()[0] for line in done.stdout.splitlines()] == [
        "path",
        "\\xe9",
        "`-",
        "1",
    ]


def test_a_narrow_terminal_without_colour(save):
    path = save(**{"long_name_" * 5: np.full(20_000_000, np.nan, "float32")})
    reading, writing = pytest.importorskip("pty", exc_type=ImportError).openpty()
    environment = {"COLUMNS": "44", "NO_COLOR": "1", "TERM": "xterm"}
    arguments = ["-m", "ckptstructs", "verify", "--finite", path]
    process = python(*arguments, stdout=writing, stderr=writing, env=environment)
    assert process.wait(300) == 1
    shown = os.read(reading, 1 << 16).decode()

    assert "Verifying" in shown
    result = shown[shown.index("not finite") :]
    assert "\x1b" not in result
    assert max(map(len, result.splitlines())) <= 44
