"""Checkpoints of earlier formats, as the present one has them.

Format 1's kinds of attribute, "frozen" and "part", are read where the others are.
"""

from typing import Any

from cltoolkit.checkpointing.values import packed_state


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    state = _from_format_1(state) if state["format"] == 1 else state
    return state | {"position": with_data_keys(state["position"])}


def with_data_keys(saved: dict[str, Any]) -> dict[str, Any]:
    """0.1 knew its data by other keys, in a checkpoint's position and in results.json."""
    names = {"data": "legacy_data", "finer_data": "legacy_nested"}
    return {names.get(name, name): value for name, value in saved.items()}


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    old = state["position"]
    evaluations = state["evaluations"]
    return {
        "model": state["model"],
        "attached": {},
        "structure": {},  # its models changed only by growing heads, which a state dict resizes
        "not_restorable": [],
        "flags": {
            "trainable": [f"model.{name}" for name in state["trainable"]],
            "modes": {f"model.{name}".rstrip("."): on for name, on in state["modes"].items()},
        },
        "by_rank": [
            [{f"model.{name}": value for name, value in buffers.items()}, {}, {}]
            for buffers in state["rank_buffers"]
        ],
        "learner": {
            "optimizer": packed_state({"state": state["optimizer"]}, "optimizer"),
            "held_back": ([], []),
        },
        "scaler": state["scaler"],
        "schedule": None,  # the optimizer's rates are those that it was made with
        "owners": {"attributes": [state["strategy"]], "before_adapting": []},
        "seen": state["seen"],
        "position": {
            "experience": old["experience"],
            "stage": old["phase"],
            "phase_step": old["experience_step"] if old["phase"] == "train" else 0,
            "step": old["step"],
            "data": old["data"],
        },
        "evaluations": evaluations | {"validation": [None] * len(evaluations["matrix"])},
        "monitor": {"seconds": state["train_seconds"], "logged": {}, "backend": state["backend"]},
        "device": state["device"],
    }
