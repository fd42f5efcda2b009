"""The next token, at each place of a sequence."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from cltoolkit.base.errors import InputError
from cltoolkit.data.fields import IGNORED, MASK
from cltoolkit.objectives.base import MeanLoss, Objective
from cltoolkit.objectives.metrics import Tensors


class LanguageModel(Objective):
    """Cross-entropy per token, scored as "loss" in nats, with its exponential as "perplexity".

    The model is one of Hugging Face's causal models, or any that maps tokens [rows, length] to
    logits [rows, length, vocabulary]. A target of -100 does not count, nor does one where the
    inputs' attention_mask is 0.

    Args:
        shift: Set it if the targets are the input tokens themselves, as Hugging Face's labels are.
            By default they are the next tokens, as `from_tokens` gives them.
    """

    counts_tokens = True

    def __init__(self, shift: bool = False) -> None:
        self.shift = shift

    def outputs(self, model: nn.Module, rows: Any) -> torch.Tensor:
        if not hasattr(model, "main_input_name"):
            return super().outputs(model, rows)
        inputs = rows.x if isinstance(rows.x, Mapping) else {"input_ids": rows.x}
        with _without_search_for_packing(inputs):
            return model(**inputs, use_cache=False).logits

    def targets(self, rows: Any) -> torch.Tensor:
        """What each place predicts, [rows, length], with -100 where nothing counts."""
        targets = rows.y.long()
        if _has_mask(rows.x):
            is_padding = rows.x[MASK] == 0
        else:
            is_padding = torch.zeros_like(targets, dtype=torch.bool)
        if self.shift:  # padding is never predicted, and predicts nothing
            following = targets.masked_fill(is_padding, IGNORED)[:, 1:]
            targets = functional.pad(following, (0, 1), value=IGNORED)
        return targets.masked_fill(is_padding, IGNORED)

    def losses(self, outputs: torch.Tensor, rows: Any) -> torch.Tensor:
        targets = self.targets(rows)
        if outputs.shape[:-1] != targets.shape:
            raise InputError(
                f"The model gives {tuple(outputs.shape)} for targets of {tuple(targets.shape)}. "
                "A language model gives logits of the shape [rows, length, vocabulary]."
            )
        # A model's weights may be in half precision, which is too coarse for a sum over tokens.
        logits = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        each = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return each.view(targets.shape)

    def weights(self, rows: Any) -> torch.Tensor:
        return (self.targets(rows) != IGNORED).sum(1)

    def metrics(self) -> dict[str, Any]:
        kind = type(self)
        if kind.outputs is not LanguageModel.outputs and kind.losses is not LanguageModel.losses:
            return {"loss": MeanLoss(self)}  # its outputs need not be logits
        return {"loss": MeanLoss(self), "perplexity": _Perplexity(self)}

    def check(self, x: Any, y: Any) -> None:
        tokens = x.get("input_ids") if isinstance(x, Mapping) else x
        if not hasattr(tokens, "shape"):
            return
        tokens = torch.as_tensor(tokens)
        targets = torch.as_tensor(y)
        if tokens.is_floating_point() and targets.ndim == 1:  # embeddings
            return
        if tokens.ndim != 1 or targets.shape != tokens.shape:
            raise InputError(
                f"A sample has inputs of shape {tuple(tokens.shape)} and a target of "
                f"{tuple(targets.shape)}. LanguageModel takes tokens, with a target for each, as "
                "cltoolkit.data.from_tokens gives them."
            )
        are_same = _agree(tokens, targets)
        are_next = _agree(tokens[1:], targets[:-1])
        if are_same and not are_next and not self.shift:
            raise InputError(
                "The targets are the input tokens themselves, so the model would learn to copy. "
                "Pass LanguageModel(shift=True), or set objective.shift in a config."
            )
        if are_next and not are_same and self.shift:
            raise InputError("The targets are the next tokens already. Leave shift out.")


@contextmanager
def _without_search_for_packing(inputs: Mapping[str, Any]) -> Iterator[None]:
    """Spare the wait with which transformers looks for packed sequences in its own positions.

    Those that it counts out once for all rows hold none. transformers has no setting for this.
    """
    masking: Any = sys.modules.get("transformers.masking_utils")
    search = getattr(masking, "find_packed_sequence_indices", None)
    if search is None or "position_ids" in inputs or torch.compiler.is_compiling():
        yield
        return

    def unless_counted_out(positions: torch.Tensor) -> torch.Tensor | None:
        return None if getattr(positions._base, "ndim", 0) == 1 else search(positions)

    masking.find_packed_sequence_indices = unless_counted_out
    try:
        yield
    finally:
        masking.find_packed_sequence_indices = search


def _has_mask(x: Any) -> bool:
    return isinstance(x, Mapping) and getattr(x.get(MASK), "ndim", 0) == 2


def _agree(tokens: torch.Tensor, targets: torch.Tensor) -> bool:
    counts = targets != IGNORED
    return bool((tokens == targets)[counts].all())


@dataclass(frozen=True)
class _Perplexity(MeanLoss):
    """Of the plain cross-entropy, also where a derived class smooths or weights its loss."""

    objective: LanguageModel

    def terms(self, outputs: torch.Tensor, rows: Any) -> Tensors:
        return {
            "total": LanguageModel.losses(self.objective, outputs, rows).sum(1),
            "weight": LanguageModel.weights(self.objective, rows),
        }

    def value(self, sums: Tensors) -> float:
        return math.exp(min(super().value(sums), 700))  # beyond that, a float overflows
