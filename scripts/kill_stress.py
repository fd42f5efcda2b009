"""Kills a run with SIGKILL at random moments, and checks that it ends as the unbroken run does.

The model has BatchNorm and dropout. Every second kill waits for a checkpoint to be half written.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from cltoolkit.base.run_files import read_metrics
from cltoolkit.experiment.build import build
from cltoolkit.experiment.config import load_config

SETTINGS = [
    *("model.name=cnn", "model.hidden=[8]", "model.dropout=0.2", "train.augment=[crop,flip]"),
    *("strategy.name=derpp", "strategy.buffer_update=step", "strategy.replay_batch_size=16"),
    *("optimizer.name=adam", "optimizer.lr=0.001", "train.schedule=cosine", "train.batch_size=20"),
    *(
        "checkpoint.every_steps=3",
        "train.log_every=1",
        "train.device=cpu",
        "loader.torch_threads=1",
    ),
]
STEPS_PER_EPOCH = 250  # over all five experiences
MOST_STEPS_BETWEEN_KILLS = 20


def start(settings: list[str], folder: Path, ranks: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "cltoolkit", "train", *settings, f"output={folder}"]
    with folder.with_suffix(".log").open("w") as log:
        return subprocess.Popen([*command, f"--nproc={ranks}"], stdout=log, stderr=log)


def kill(run: subprocess.Popen[bytes], folder: Path, steps: int, in_save: bool) -> bool:
    """Kill all of `run` once it has logged `steps` more rows. Returns whether a save was cut."""
    target = sum(1 for _ in read_metrics(folder)) + steps
    while run.poll() is None and sum(1 for _ in read_metrics(folder)) < target:
        time.sleep(0.01)
    if run.returncode is not None:
        sys.exit(f"The run ended before its kill:\n{folder.with_suffix('.log').read_text()}")
    processes = [*psutil.Process(run.pid).children(recursive=True), psutil.Process(run.pid)]
    time.sleep(random.uniform(0, 0.01))
    while in_save and run.poll() is None and not any(folder.glob("checkpoints/.*.partial")):
        pass
    for process in processes:
        process.kill()
    run.wait()
    return any(folder.glob("checkpoints/.*.partial"))


def accuracy_of(settings: list[str], weights: dict[str, torch.Tensor]) -> float:
    trainer, benchmark = build(load_config(None, settings))
    model, accuracies = trainer.model.eval(), []
    model.load_state_dict(weights)
    for experience in benchmark.stream:
        x, y = zip(*(experience.test[row] for row in range(len(experience.test))), strict=True)
        predicted = model(benchmark.eval_transform(torch.stack(x))).argmax(1)
        accuracies.append((predicted == torch.tensor(y)).double().mean().item())
    return sum(accuracies) / len(accuracies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--nproc", type=int, default=1)
    arguments = parser.parse_args()
    random.seed(0)
    epochs = 1 + arguments.kills * MOST_STEPS_BETWEEN_KILLS // STEPS_PER_EPOCH
    settings = [*SETTINGS, f"train.epochs={epochs}"]
    with tempfile.TemporaryDirectory() as name:
        killed, unbroken, cut_saves = Path(name, "killed"), Path(name, "unbroken"), 0
        for number in range(arguments.kills):
            steps = random.randint(4, MOST_STEPS_BETWEEN_KILLS)
            cut_saves += kill(start(settings, killed, arguments.nproc), killed, steps, number % 2)
        for folder in (killed, unbroken):
            if start(settings, folder, arguments.nproc).wait():
                sys.exit(folder.with_suffix(".log").read_text())
        found, expected = (torch.load(folder / "model.pt") for folder in (killed, unbroken))
        results = json.loads((killed / "results.json").read_text())
    different = [name for name in expected if not torch.equal(found[name], expected[name])]
    accuracy = accuracy_of(settings, found)
    print(
        f"{arguments.kills} kills, {cut_saves} of them during a save. The last attempt went on "
        f"from step {results['resumed_from_step']} of {results['steps']}.\n"
        f"Tensors that differ from the unbroken run's: {len(different)} of {len(expected)}.\n"
        f"Accuracy: {results['final_accuracy']:.1%} reported, {accuracy:.1%} from model.pt."
    )
    is_right = not different and abs(accuracy - results["final_accuracy"]) < 1e-9
    sys.exit(not (is_right and results["resumed_from_step"]))


if __name__ == "__main__":
    main()
