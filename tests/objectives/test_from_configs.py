import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import cltoolkit as cl
from cltoolkit.experiment import build
from cltoolkit.experiment.config import load_config
from tests import texts
from tests.commands import in_process

EXAMPLE = Path(__file__).parents[2] / "examples/continued_pretraining.toml"
WORDS = {
    "english.txt": "the cat sat with a dog and they would think of nothing",
    "german.txt": "der Kater saß über zwölf Mäusen und zählte keinen Käse",
}


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """The example's texts in the working folder, and the overrides for a tiny random model."""
    monkeypatch.chdir(tmp_path)
    for name, words in WORDS.items():
        Path(name).write_text(" ".join(np.random.default_rng(0).choice(words.split(), 3000)))
    texts.gpt(vocab_size=257, n_embd=32).save_pretrained(texts.save_tokenizer(tmp_path / "tiny"))
    settings = "benchmark.length=16", "benchmark.test_tokens=512", "optimizer.lr=0.01"
    budget = "train.tokens=5120", "train.first.tokens=5120"
    return "model.name=transformers/tiny", *settings, *budget


@pytest.mark.slow
def test_the_report_shows_replay_holding_the_english_loss(tiny):
    for share in 0, 0.25:
        printed = in_process(
            "train", EXAMPLE, *tiny, f"strategy.share={share}", f"output=r/{share}"
        )
    assert "Loss on each test set" in printed and "Final perplexity" in printed
    status = in_process("status", "r/0.25")
    assert "Tokens/s" in status and "Loss" in status and "%" not in status
    assert "Final loss" in in_process("report", "r", "--bold")
    with Path("r/report/summary.csv").open() as file:
        without, with_replay = (float(row["forgetting_mean"]) for row in csv.DictReader(file))
    assert without > 0.8 and with_replay < without / 2
    rows = Path("r/report/summary.md").read_text().splitlines()
    final_losses = [row.split("|")[3] for row in rows[-2:]]
    assert "%" not in rows[0] and ["**" in cell for cell in final_losses] == [False, True]
    asked = in_process("report", "r", "--metrics=final_loss,perplexity", "--bold")
    assert asked.count("* ") == 3  # one for each column, and the note below
    final = json.loads(Path("r/0.25/results.json").read_text())["final_score"]
    assert f"{final:.4f}" in in_process("evaluate", "r/0.25")


def test_packed_tokens_train_as_their_text_does_and_lora_opens_with_from_pretrained(tiny):
    import transformers

    for name in WORDS:
        assert "tokens in" in in_process("pack", name, "--tokenizer=tiny")
    lora = *tiny, "model.lora.r=2", "train.tokens=256", "train.first.tokens=256"
    lora += ("train.warmup_steps=2",)
    as_text = build.train(load_config(EXAMPLE, [*lora, "output=a"]))
    packed = "benchmark.corpora=[english.npy,germ*.npy]"
    trainer, benchmark = build.build(load_config(EXAMPLE, [*lora, packed, "output=b"]))
    assert trainer.fit(benchmark).metrics == as_text.metrics
    assert all("lora" in n for n, p in trainer.model.named_parameters() if p.requires_grad)
    saved = transformers.AutoTokenizer.from_pretrained("a/pretrained")
    assert saved("cat") == transformers.AutoTokenizer.from_pretrained("tiny")("cat")
    assert saved("cat").input_ids
    x = torch.arange(9)[None]
    opened = transformers.AutoModelForCausalLM.from_pretrained("b/pretrained")
    assert torch.allclose(opened(x).logits, trainer.model.eval()(x).logits, atol=1e-6)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("benchmark.corpora=[french.txt]", "french.txt is no file"),
        ("benchmark.length=none", "need benchmark.length"),
        ("benchmark.length=64", "32 positions"),
        ("benchmark.test_tokens=999999", "are to be held out"),
        ("model.lora.rank=2", "peft refuses model.lora"),
        ("strategy.name=derpp", "is a method for classes"),
    ],
)
def test_a_mistake_is_named(tiny, override, message):
    with pytest.raises(cl.InputError, match=message):
        build.train(load_config(EXAMPLE, [*tiny, override]))


def test_two_lengths_are_refused_before_the_texts_and_the_model_are_looked_for():
    with pytest.raises(cl.InputError, match=r"train\.steps and train\.tokens both set"):
        build.build(load_config(EXAMPLE, ["train.steps=5", "model.name=transformers/./missing"]))


def planes():
    x = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
    return [(TensorDataset(x, slope * x[:, :2]),) * 2 for slope in (1, 2)]


def test_regression_from_a_config_gets_an_output_for_each_target(tmp_path):
    words = (
        "benchmark.stream=tests.objectives.test_from_configs:planes",
        "objective.name=regression",
    )
    more = "model.hidden=[16]", "train.steps=60", "strategy.name=naive", "loader.workers=0"
    results = build.train(load_config(None, [*words, *more, f"output={tmp_path}"]))
    assert results.metrics["mse"][-1][1] < 0.1 < results.forgetting
