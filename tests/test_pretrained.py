import keras
import numpy as np
import pytest
from commands import evaluate

import defenselab
from prefilter.errors import InputError


@pytest.mark.parametrize("name", ["inception_v3", "inception_resnet_v2"])
def test_pretrained_models_classify_real_photos(name, real_data, tmp_path):
    report = evaluate(name, tmp_path, dataset=real_data / "photos", attacks="none", limit=8)
    assert report["clean_accuracy"] >= 7 / 8


def test_keras_own_weights_file_is_given_its_input_range(tmp_path):
    network = keras.applications.ResNet50V2(weights=None, classifier_activation=None)
    network.save_weights(tmp_path / "net.weights.h5")
    images = np.random.default_rng(0).random((1, 224, 224, 3), np.float32)
    model = defenselab.load_model("resnet50_v2", weights=str(tmp_path / "net.weights.h5"))
    np.testing.assert_allclose(model(images), network(2 * images - 1), atol=1e-5)


def test_a_failed_download_never_leaves_random_weights(monkeypatch):
    def refuse(*_, revision):
        assert len(revision) == 40
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(InputError, match=r"no route.*`weights`"):
        defenselab.load_model("inception_v3")
