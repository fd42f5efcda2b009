"""Each kind of field is collated, padded, sliced into groups and moved as its type says."""

import runpy
import signal
import sys
from collections import UserDict
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import (
    BatchEncoding,
    DataCollatorWithPadding,
    GPT2Config,
    GPT2ForSequenceClassification,
)

import cltoolkit as cl
from cltoolkit.data import Collate, Padded, fields
from cltoolkit.launchers.processes import RankDiedError, on_ranks
from tests import toys
from tests.loading.samples import epoch

IN_PROCESS = {"loader": {"workers": 0, "torch_threads": 1}}


class Pair(NamedTuple):
    number: Any
    name: Any


@dataclass(frozen=True)
class Record:
    number: Any
    name: Any


STRUCTS = {
    "dict": (lambda number, name: {"number": number, "name": name}, lambda x: x.values()),
    "named tuple": (Pair, lambda x: x),
    "dataclass": (Record, lambda x: (x.number, x.name)),
    "tokenizer's": (lambda a, b: BatchEncoding({"number": a, "name": b}), lambda x: x.values()),
    "list": (lambda *parts: list(parts), lambda x: x),
}


@pytest.mark.parametrize(("kind", "workers"), [*((k, 0) for k in STRUCTS), ("dataclass", 1)])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_struct_keeps_its_type_and_its_rows_in_every_group(kind, workers, accumulate):
    make, parts = STRUCTS[kind]
    rows = [(make(torch.tensor([float(row)]), f"n{row}"), row % 4) for row in range(16)]
    replayed = []

    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(next(iter(parts(x))))

    class Checking(cl.strategies.Replay):
        def loss(self, step):
            for group in step, step.new, step.replayed:
                number, names = parts(group.x)
                assert type(group.x) is type(rows[0][0])
                assert names == [f"n{row:.0f}" for row in number.flatten()]
                assert torch.equal(number.flatten().long() % 4, group.y)
            replayed.append(len(step.replayed.y))
            return step.loss()

    settings = {"batch_size": 4, "accumulate": accumulate, "loader": {"workers": workers}}
    trainer = toys.trainer(Checking(4), Model(1, 4), **settings)
    trainer.fit(cl.benchmarks.class_incremental(rows, rows, 2))
    assert max(replayed) == 4 // accumulate


class Outputs:
    def __init__(self, logits, hidden):
        self.logits, self.hidden = logits, hidden


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits, hidden: SimpleNamespace(logits=logits, hidden=hidden),
        dataclass(type("Own", (), {"__annotations__": {"logits": Any, "hidden": Any}})),
        Outputs,
    ],
)
def test_a_groups_output_holds_its_own_rows(wrap):
    class Model(nn.Linear):
        def forward(self, x):
            return wrap(super().forward(x.flatten(1)), x)

    def check(step):
        assert torch.equal(step.replayed.output.hidden, step.replayed.x)

    toys.trainer(cl.strategies.Replay(12) + toys.Watch(check), Model(64, 6)).fit(toys.benchmark())


def test_every_tensor_of_a_batch_reaches_the_device():
    def collate(samples):
        inner = Record(torch.zeros(2), ["a", "b"])
        return UserDict(ids=torch.zeros(2), inner=Pair(inner, None)), torch.zeros(2)

    (batch,) = epoch([(0, 0)] * 2, collate_fn=collate, device="meta", workers=0)
    assert batch.x["ids"].is_meta and batch.x["inner"].number.number.is_meta
    assert batch.x["inner"].number.name == ["a", "b"]


def test_padded_fields_get_their_value_length_and_dimension():
    rows = [({"wave": torch.ones(2, n), "rate": 8}, torch.arange(n)) for n in (1, 3)]
    collate = Collate(x={"wave": Padded(dim=-1, length=4)}, y=Padded(value=-1))
    (batch,) = epoch(rows, collate_fn=collate, shuffle=False, workers=0)
    assert batch.x["wave"].tolist() == [[[1, 0, 0, 0]] * 2, [[1, 1, 1, 0]] * 2]
    assert batch.y.tolist() == [[0, -1, -1], [0, 1, 2]] and batch.x["rate"].tolist() == [8, 8]
    x, y = next(iter(DataLoader(rows, 2, collate_fn=collate)))
    torch.testing.assert_close([x, y], [batch.x, batch.y])


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"wave": Padded(dim=1, length=2)}, "length 3, and is to be padded to 2"),
        ({"wave": Padded()}, "Set Padded's dim"),
        ({"wav": Padded()}, r"no field 'wav' to pad. It has \['wave'\]"),
        (Padded(), "Name the field"),
        (None, r"x\['wave'\] has the shapes \(2, 1\) and \(2, 3\).*Padded"),
    ],
)
def test_padding_that_does_not_fit_is_named(schema, message):
    rows = [({"wave": torch.ones(2, n)}, 0) for n in (1, 3)]
    with pytest.raises(cl.InputError, match=message):
        epoch(rows, collate_fn=Collate(x=schema), workers=0)


def test_tokens_get_a_mask_and_labels_are_padded_to_their_own_length():
    rows = [{"input_ids": [5, 6, 7], "labels": [8]}, {"input_ids": [5], "labels": [8, 9]}]
    (batch,) = epoch(cl.data.from_rows(rows, ["input_ids"], "labels"), shuffle=False, workers=0)
    assert batch.x["input_ids"].tolist() == [[5, 6, 7], [5, 0, 0]]
    assert batch.x["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert batch.y.tolist() == [[8, -100], [8, 9]]


@pytest.mark.parametrize("lengths", [(2, 2), (2, 3)])
def test_a_length_for_the_ids_holds_for_all_fields_of_tokens(lengths):
    collate = Collate(x={"input_ids": Padded(length=4)}, pad_token_id=9)
    x, y = collate([({"input_ids": [1] * count}, [2] * count) for count in lengths])
    assert x["input_ids"][0].tolist() == [1, 1, 9, 9]
    assert x["attention_mask"][0].tolist() == [1, 1, 0, 0]
    assert y[0].tolist() == [2, 2, -100, -100]


def test_padding_keeps_floats_beside_a_longer_row_of_whole_numbers():
    x, _ = Collate(x=Padded())([([0, 0], 0), ([0.5], 0), ([], 0)])
    assert x.tolist() == [[0, 0], [0.5, 0], [0, 0]]


def test_an_attribute_that_a_dataclass_derives_is_a_field():
    @dataclass
    class Measured:
        wave: torch.Tensor

        def __post_init__(self):
            self.length = len(self.wave)

    x, _ = Collate(x={"wave": Padded()})([(Measured(torch.ones(n)), 0) for n in (2, 4)])
    assert x.length.tolist() == [2, 4]


def test_the_remedy_for_unequal_shapes_can_be_copied():
    rows = [({"audio": (torch.ones(2, n),)}, 0) for n in (2, 4)]
    with pytest.raises(cl.InputError) as refusal:
        Collate()(rows)
    code = str(refusal.value).partition("collate_fn=")[2].partition(", or a")[0]
    assert eval(code, {"cltoolkit": cl})(rows)[0]["audio"][0].shape == (2, 2, 4)


@pytest.mark.parametrize(
    ("collate_fn", "message"),
    [
        (Collate, "cannot be given the samples"),
        (lambda rows: (*Collate()(rows), torch.ones(len(rows))), r"\(\(x, lengths\), y\)"),
    ],
)
def test_a_collate_fn_of_another_form_is_named(collate_fn, message):
    with pytest.raises(cl.InputError, match=message):
        toys.weights(toys.trainer(collate_fn=collate_fn, loader={"workers": 0}))


SCRIPT = """
import dataclasses, torch, cltoolkit as cl

@dataclasses.dataclass
class Clip:
    wave: torch.Tensor

class Clips(list):
    def __getitem__(self, row):
        return Clip(torch.full((2,), float(list.__getitem__(self, row)))), row % 2

def checked(clip):
    assert isinstance(clip, Clip)
    return clip

class Model(torch.nn.Linear):
    def forward(self, clip):
        return super().forward(checked(clip).wave)

def stream():
    for number in range(3):
        yield Clips(range(number, number + 4))

model = Model(2, 2)
benchmark = cl.benchmarks.from_stream(stream, Clips(range(4)), checked, keep_past=False)
optimizer = torch.optim.SGD(model.parameters())
trainer = cl.Trainer(model, optimizer, cl.strategies.Replay(4), 4, loader={"workers": 1})
assert trainer.fit(benchmark).steps == 3
"""


def test_a_sample_class_of_the_users_script_is_one_class_in_all_processes():
    def run_as_main():
        sys.modules["__main__"] = main = ModuleType("__main__")
        exec(SCRIPT, vars(main))

    on_ranks(1, run_as_main, timeout=60)


class Tokenizer:
    """As much of one as Hugging Face's collator calls."""

    def pad(self, rows, **_):
        ids = [torch.tensor(row["input_ids"]) for row in rows]
        padded = pad_sequence(ids, batch_first=True, padding_value=49)
        labels = torch.tensor([row["label"] for row in rows])
        return BatchEncoding({"input_ids": padded, "attention_mask": padded != 49, "label": labels})


@pytest.mark.parametrize("by_collator", [False, True])
def test_a_decoder_scores_a_sample_alike_in_any_batch(by_collator):
    rows = [{"input_ids": list(range(1, 4 + row % 5)), "label": row % 2} for row in range(12)]
    data = rows if by_collator else cl.data.from_rows(rows, x=["input_ids"])

    def scores(batch_size):
        torch.manual_seed(0)
        sizes = {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
        config = GPT2Config(**sizes, bos_token_id=49, eos_token_id=49, pad_token_id=49)
        trainer = toys.trainer(
            cl.strategies.Naive(),
            GPT2ForSequenceClassification(config),
            eval={"batch_size": batch_size},
            collate_fn=DataCollatorWithPadding(Tokenizer()) if by_collator else None,
            **IN_PROCESS,
        )
        trainer.fit(cl.benchmarks.from_stream([data], [data]))
        return trainer.predict(data)

    torch.testing.assert_close(scores(1), scores(12), atol=1e-5, rtol=0)


SIGNALS = [(torch.linspace(1, row, 4 + row % 5), row % 2) for row in range(16)]


class Pooling(nn.Module):
    def __init__(self, pool, *between):
        super().__init__()
        self.pool = pool
        self.layers = nn.Sequential(nn.Conv1d(1, 2, 1, bias=False), *between)

    def forward(self, x):
        return self.pool(self.layers(x[:, None]), 2)


def fit_signals(model, collate_fn):
    trainer = toys.trainer(model=model, lr=1e-3, collate_fn=collate_fn, **IN_PROCESS)
    return trainer.fit(cl.benchmarks.class_incremental(SIGNALS, SIGNALS, 2))


def padding(samples, batch_first=True):
    xs, ys = zip(*samples, strict=True)
    return pad_sequence(xs, batch_first=batch_first), torch.tensor(ys)


def test_padding_that_a_model_ignores_or_that_has_one_length_trains():
    assert fit_signals(Pooling(torch.sum), padding).steps == 2
    fixed = Collate(x=Padded(length=8))
    assert fit_signals(Pooling(torch.mean, nn.BatchNorm1d(2)), fixed).steps == 2


def mixing(samples):
    x, y = Collate(x=Padded(length=8))(samples)
    return (x + x.roll(1, 0)) / 2, y


@pytest.mark.parametrize(
    ("model", "collate_fn", "message"),
    [
        (Pooling(torch.mean), Collate(x=Padded()), "output depends on the others.*length="),
        (Pooling(torch.mean), padding, "output depends on the others"),
        (Pooling(torch.sum), mixing, "mixes samples"),
        (Pooling(torch.sum, nn.BatchNorm1d(2)), padding, "layers.1 would take its statistics"),
        (Pooling(torch.sum), lambda rows: padding(rows, False), "batch_first=True"),
        (
            Pooling(torch.sum),
            lambda rows: padding(sorted(rows, key=lambda row: -len(row[0]))),
            "order of the samples|depends on the others",
        ),
    ],
)
def test_a_result_that_would_depend_on_the_batch_is_refused(model, collate_fn, message):
    with pytest.raises(cl.InputError, match=message):
        fit_signals(model, collate_fn)


@pytest.mark.parametrize("batch_size", [2, 3])
def test_a_list_with_an_image_for_each_row_is_cut_by_rows(batch_size):
    """Three images of three channels look like three columns of three rows."""
    rows = [(torch.full((3, 2, 2 + row % 2), float(row % 4)), row % 4) for row in range(12)]

    class Model(nn.Linear):
        def forward(self, images):
            return super().forward(torch.stack([image.mean((1, 2)) for image in images]))

    def check(step):
        for group in step.new, step.replayed:
            assert [image.shape[0] for image in group.x] == [3] * len(group.y)
            assert [int(image.mean()) for image in group.x] == group.y.tolist()

    def collate(samples):
        return [x for x, _ in samples], torch.tensor([y for _, y in samples])

    strategy = cl.strategies.Replay(4) + toys.Watch(check)
    trainer = toys.trainer(
        strategy, Model(3, 4), batch_size=batch_size, collate_fn=collate, **IN_PROCESS
    )
    trainer.fit(cl.benchmarks.class_incremental(rows, rows, 2))


def test_a_rank_with_no_rows_gets_a_placeholder_of_each_field():
    empty = {"name": fields.PerRow(), "clip": Pair(torch.zeros(0, 3), None), "mask": torch.zeros(0)}
    row = fields.placeholder(empty)
    assert (row["name"], row["clip"].number.shape, row["mask"].tolist()) == ([""], (1, 3), [1])


def sizes_of(count, **settings):
    sizes = []
    strategy = cl.strategies.Naive() + toys.Watch(lambda step: sizes.append(len(step.y)))
    data = toys.images(count, 1)
    results = toys.trainer(strategy, batch_size=32, **settings).fit(
        cl.benchmarks.from_stream([data], data)
    )
    assert results.test_sizes == [count]
    return sizes


def test_drop_last_drops_a_short_batch_and_an_even_rest_stays_even():
    assert sizes_of(75, drop_last=True) == [32, 32]
    assert sizes_of(74) == [32, 22, 20]
    with pytest.raises(cl.InputError, match="has 31 samples, and drop_last"):
        sizes_of(31, drop_last=True)


def test_drop_last_never_skips_a_later_experience():
    images = toys.images()
    stream = cl.benchmarks.from_stream([images, images.subset(range(7))], images)
    with pytest.raises(cl.InputError, match="Experience 1 has 7 samples, and drop_last"):
        toys.weights(toys.trainer(drop_last=True), stream)


def test_the_signals_example_ends_alike_on_three_ranks_and_through_a_kill(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "signals.py"

    def train(name, **settings):
        run = runpy.run_path(str(example))["train"]
        results = run(tmp_path / name, **IN_PROCESS, **settings)
        return results.final_accuracy, results.resumed_from_step

    assert train("one")[0] > 0.9
    dying = {"loggers": [toys.signal_at(40, signal.SIGKILL)], "log_every": 1}
    with pytest.raises(RankDiedError):
        on_ranks(3, lambda: train("three", checkpoint={"every_steps": 15}, **dying))
    assert on_ranks(3, lambda: train("three"))[0][1] == 30
    weights = [torch.load(tmp_path / name / "model.pt") for name in ("one", "three")]
    assert toys.distance(*weights) < 1e-10
