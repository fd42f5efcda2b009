"""Models as they come."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import cltoolkit as cl
from cltoolkit import strategies as s
from tests import toys


class Wrapping(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.inner = toys.mlp()
        self.wrap = wrap

    def forward(self, x):
        features = self.inner.backbone(x)
        return self.wrap(logits=self.inner.head(features), features=features)


@pytest.mark.parametrize("wrap", [dict, SimpleNamespace])
@pytest.mark.parametrize("strategy", [s.DERpp, s.ICaRL])
def test_an_output_with_logits_trains_as_a_tensor_does(wrap, strategy):
    model = Wrapping(wrap)
    toys.weights(toys.trainer(strategy(12), model))
    assert toys.distance(model.inner.state_dict(), toys.weights(toys.trainer(strategy(12)))) == 0


def test_an_output_without_logits_is_named():
    with pytest.raises(cl.InputError, match="tuple with nothing called logits"):
        toys.weights(toys.trainer(model=Wrapping(lambda **parts: tuple(parts.values()))))


class ClassToken(nn.Module):
    """The backbone of a Hugging Face ViT, spelled out."""

    def __init__(self, vit):
        super().__init__()
        self.vit = vit

    def forward(self, x):
        return self.vit(pixel_values=x).last_hidden_state[:, 0]


def test_a_hugging_face_model_trains_as_its_backbone_and_head_do():
    import transformers

    config = transformers.ViTConfig(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        image_size=8,
        patch_size=4,
        num_channels=1,
        num_labels=6,
    )
    torch.manual_seed(0)
    model = transformers.ViTForImageClassification(config).eval()
    untrained, twin = copy.deepcopy(model), copy.deepcopy(model)
    found, expected = s.ICaRL(24), s.ICaRL(24)
    toys.weights(toys.trainer(found, model))
    toys.weights(
        toys.trainer(expected, cl.models.Classifier(ClassToken(twin.vit), twin.classifier))
    )
    assert toys.distance(model.state_dict(), twin.state_dict()) == 0
    assert toys.distance(model.state_dict(), untrained.state_dict()) > 0.01
    assert found.totals["features"].shape == (6, 8)
    assert torch.equal(found.totals["features"], expected.totals["features"])


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 16))

    def forward(self, features):
        return functional.normalize(features) @ functional.normalize(self.weight).T


def test_features_are_asked_of_a_classifier_and_never_guessed():
    strategy = s.NCM()
    toys.weights(toys.trainer(strategy, cl.models.Classifier(toys.mlp().backbone, Cosine())))
    assert strategy.totals["features"].shape == (6, 16)
    with pytest.raises(cl.InputError, match=r"Give it a method features\(x\)"):
        toys.weights(toys.trainer(s.NCM(), nn.Sequential(toys.mlp().backbone, Cosine())))


def test_a_frozen_backbone_of_a_model_in_eval_mode_keeps_its_statistics():
    model = toys.cnn().eval()
    model.backbone.requires_grad_(False)
    before = model.head.weight.clone()
    found = toys.weights(toys.trainer(model=model))
    assert found["backbone.1.num_batches_tracked"] == 0
    assert not torch.equal(found["head.weight"], before)


def test_frozen_batchnorm_whose_statistics_would_go_on_learning_is_refused():
    model = toys.cnn()
    model.backbone.requires_grad_(False)
    with pytest.raises(cl.InputError, match=r"Call \.eval\(\) on the frozen part"):
        toys.weights(toys.trainer(model=model))


def test_layers_that_a_models_own_train_method_keeps_in_eval_mode_stay_so():
    class StillNorms(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].backbone[1].eval()
            return self

    found = toys.weights(toys.trainer(model=StillNorms(toys.cnn())))
    assert found["0.backbone.1.num_batches_tracked"] == 0


class Merging(nn.Linear):
    """As loralib's layers do, it adds its update to the weight for as long as it is evaluated."""

    def __init__(self, merges):
        torch.manual_seed(0)
        super().__init__(64, 6)
        self.weight.requires_grad_(False)
        self.update = nn.Parameter(torch.zeros(6, 64))
        self.merges = merges
        self.is_merged = False

    def train(self, mode=True):
        if self.merges and mode == self.is_merged:
            self.weight.data += (-1 if mode else 1) * self.update.data
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        weight = self.weight if self.is_merged else self.weight + self.update
        return functional.linear(x.flatten(1), weight, self.bias)


def test_a_layer_that_merges_its_adapter_for_evaluation_goes_on_training():
    merging, plain = (toys.weights(toys.trainer(model=Merging(flag))) for flag in (True, False))
    assert toys.distance(merging, plain) < 1e-5
