"""A config gives parts of the model settings of their own."""

import pytest
import torch

import cltoolkit as cl
from cltoolkit.experiment.build import build, train
from cltoolkit.experiment.config import load_config


def config(*overrides):
    return load_config(None, ["benchmark.take=1", "model.hidden=[8,8]", *overrides])


def settings_by_name(*overrides):
    trainer, _ = build(config(*overrides))
    groups = {p: group for group in trainer.optimizer.param_groups for p in group["params"]}
    named = trainer.model.named_parameters()
    return {name: (groups[p]["lr"], groups[p]["weight_decay"]) for name, p in named}


def test_a_part_takes_its_own_settings_and_then_those_of_what_holds_it():
    found = settings_by_name(
        "optimizer.weight_decay=0.1",
        "optimizer.spare_biases_and_norms=true",
        "optimizer.parts.backbone.lr=0.01",
        "optimizer.parts.backbone.1.weight_decay=0.2",
    )
    assert found["backbone.1.weight"] == (0.01, 0.2)
    assert found["backbone.1.bias"] == (0.01, 0)
    assert found["backbone.3.weight"] == (0.01, 0.1)
    assert found["head.weight"] == (0.05, 0.1)


def test_a_part_with_no_rate_stays_and_the_stored_config_opens_the_run(tmp_path):
    own = config(f"output={tmp_path}", "optimizer.parts.backbone.1.lr=0")
    before = build(own)[0].model.state_dict()
    results = train(own)
    after = torch.load(tmp_path / "model.pt")
    assert torch.equal(after["backbone.1.weight"], before["backbone.1.weight"])
    assert not torch.equal(after["backbone.3.weight"], before["backbone.3.weight"])
    assert train(load_config(tmp_path / "config.toml", [])) == results


def test_a_scheduler_may_have_a_rate_for_each_group(tmp_path):
    scheduler = 'scheduler={name="OneCycleLR",every="step",max_lr=[0.1,0.01]}'
    assert train(config(f"output={tmp_path}", "optimizer.parts.head.lr=0.1", scheduler)).steps == 16


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer.parts.backbon.lr=0.1"], "Did you mean backbone"),
        (["optimizer.parts.head.rate=0.1"], "rate"),
        (["optimizer.parts.head=0.1"], "head"),
        (["optimizer.name=adam", "optimizer.parts.head.momentum=0.5"], "has no momentum"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(cl.InputError, match=message):
        build(config(*overrides))
