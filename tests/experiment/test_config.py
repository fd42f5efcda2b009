import tomllib

import pytest

import cltoolkit as cl
from cltoolkit.experiment.build import train
from cltoolkit.experiment.config import load_config


def config(tmp_path, text, *overrides):
    (tmp_path / "replay.toml").write_bytes(text.encode())
    return load_config(tmp_path / "replay.toml", overrides)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (
            "[strategy]\nbufer_size = 5",
            [],
            "strategy.bufer_size in replay.toml is not a setting. Did you mean buffer_size?",
        ),
        ("", ["trian.epochs=1"], "trian is not a setting. Did you mean train?"),
        ("[train]\nepochs = 'two'", [], "train.epochs in replay.toml is 'two'."),
        ("", ["train.epochs=0"], "train.epochs on the command line is 0."),
        ("", ["optimizer.lr=nan"], "optimizer.lr on the command line is nan."),
        ("", ["strategy.name=repaly"], "Did you mean replay?"),
        ("", ["train.augment=[flop]"], "Did you mean flip?"),
        ("[train]\nlr = 0.1", [], "Did you mean optimizer.lr?"),
        ("[optimizer]\nlr = '0.1'", [], "a number, without quotes"),
        ("", ["model.name=resnet50"], "torchvision/resnet50"),
        ("", ["model.name=my:Net", "model.args=3"], "model.args on the command line is 3."),
        ("", [f"seed={10**20}"], "seed on the command line"),
        ("", ["epochs"], "'epochs' is not an override."),
        ("seed = 1", ["seed.x=1"], "seed is a value, not a table"),
        ("model = 'mlp'", [], "a table of settings, as in model.name=mlp."),
        ("[model]\nname = “mlp”", [], "replay.toml is not valid TOML"),
        ("", ["benchmark.name=split-imagenet"], "Set benchmark.root to its folder."),
        ("", ["benchmark.root=data"], "Set benchmark.dataset."),
        ("", ["benchmark.mean=[0.5]"], "both benchmark.mean and benchmark.std"),
        ("", ["benchmark.name=split-mnist", "benchmark.dataset=cifar10"], "Remove one of them"),
    ],
)
def test_a_mistake_names_its_key_and_where_it_is(tmp_path, text, overrides, message):
    with pytest.raises(cl.InputError) as caught:
        config(tmp_path, text, *overrides)
    assert message in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(cl.InputError, match=r"gone\.toml cannot be read"):
        load_config(tmp_path / "gone.toml")


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("optimizer.lr=1e-3", 0.001),
        ("optimizer.lr=.5", 0.5),
        ("optimizer.lr=1", 1),
        ("train.compile=True", True),
        ("model.hidden=[10, 20]", [10, 20]),
        ("train.augment=[crop,Flip]", ["crop", "flip"]),
        ("strategy.name=DER++", "derpp"),
        ("strategy.name=ER_ACE", "er-ace"),
        ("output=2024", "2024"),
        ("output=a b/$c#'d'=e", "a b/$c#'d'=e"),
        ("wandb.project=2024-01-01", "2024-01-01"),
        ("train.clip_norm=none", None),
    ],
)
def test_overrides_are_read_as_typed(tmp_path, override, value):
    found = config(tmp_path, "[train]\nclip_norm = 1", override).model_dump()
    for key in override.partition("=")[0].split("."):
        found = found[key]
    assert found == value


def test_a_file_from_windows_reads_as_a_clean_one(tmp_path):
    assert config(tmp_path, "\ufeffseed = 3\r\n\r\n") == config(tmp_path, "seed = 3\n")


def test_the_resolved_config_loads_and_is_the_same_experiment(tmp_path):
    given = load_config(None, [f"output={tmp_path}", "benchmark.take=1", "strategy.name=der"])
    results = train(given)
    assert tomllib.loads((tmp_path / "config.toml").read_text())["train"]["batch_size"] == 64
    assert train(load_config(tmp_path / "config.toml")) == results
    with pytest.raises(cl.InputError, match=r"train\.epochs is 2, and was 1"):
        train(load_config(tmp_path / "config.toml", ["train.epochs=2"]))


def test_a_strategy_setting_that_was_at_its_default_cannot_change(tmp_path):
    words = [f"output={tmp_path}", "benchmark.take=1"]
    train(load_config(None, words))
    with pytest.raises(cl.InputError, match=r"strategy\.buffer_size is 5, and was"):
        train(load_config(None, [*words, "strategy.buffer_size=5"]))
