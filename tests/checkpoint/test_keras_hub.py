"""KerasHub's tasks, with their tokenizers. Only the `hub` environment has it."""

import importlib
import importlib.util

import numpy as np
import pytest

from ckptstructs import TrainingCheckpoint, load_weights, save_weights
from tests.support import random_like

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("keras_hub"), reason="KerasHub"
)
TEXTS = ["good", "bad good"]


@pytest.fixture
def new_task(monkeypatch):
    # KerasHub 0.32 looks for these where Keras 3.16 no longer has them.
    backend = importlib.import_module("keras.src.backend")
    masking = importlib.import_module("keras.src.backend.common.masking")
    for name in ("get_keras_mask", "set_keras_mask"):
        monkeypatch.setattr(backend, name, getattr(masking, name), raising=False)
    from keras_hub import models

    def make(words):
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tokenizer = models.DistilBertTokenizer(vocabulary=special + words)
        task = models.DistilBertTextClassifier(
            models.DistilBertBackbone(9, 2, 2, 8, 16, max_sequence_length=8),
            num_classes=2,
            preprocessor=models.DistilBertTextClassifierPreprocessor(tokenizer, 8),
        )
        for weight in task.weights:
            weight.assign(random_like(weight) - 0.35)
        return task

    return make


def test_a_task_comes_back_with_its_tokenizer(new_task, path):
    source, target = new_task(["good", "bad"]), new_task(["bad", "other", "good"])
    target.predict(TEXTS, verbose=0)
    load_weights(target, save_weights(source, path))

    assert target.preprocessor.tokenizer.get_vocabulary()[5:] == ["good", "bad"]
    np.testing.assert_array_equal(
        *(m.predict(TEXTS, verbose=0) for m in (source, target))
    )


@pytest.mark.parametrize("subtree", ["backbone", "_backbone"])
def test_a_backbone_loads_from_a_task(new_task, subtree, path):
    source, target = new_task(["good"]), new_task(["good"]).backbone
    load_weights(target, save_weights(source, path), subtree=subtree)

    np.testing.assert_equal(target.get_weights(), source.backbone.get_weights())


def test_lora_adapters_ship_alone(new_task, tmp_path):
    source, target = new_task(["good", "bad"]), new_task(["good", "bad"])
    target.backbone.set_weights(source.backbone.get_weights())
    for task in (source, target):
        task.backbone.enable_lora(2)
    callbacks = [TrainingCheckpoint(tmp_path / "run")]
    source.fit(TEXTS, np.array([1, 0]), verbose=0, callbacks=callbacks)
    report = load_weights(
        target, save_weights(source, tmp_path / "w", skip_frozen=True)
    )

    np.testing.assert_array_equal(
        *(m.predict(TEXTS, verbose=0) for m in (source, target))
    )
    assert any("token_embedding" in name for name in report.ignored)
