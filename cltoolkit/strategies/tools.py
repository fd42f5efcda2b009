"""Helpers for writing a strategy. Ours import nothing else that is not public."""

from cltoolkit.base.errors import number_within, whole_number
from cltoolkit.data.dataset import join
from cltoolkit.data.fields import uploaded
from cltoolkit.data.index import grouped
from cltoolkit.models.heads import overlaid
from cltoolkit.models.vits import Attention, Vit, vit_in, with_prefixes, with_tokens
from cltoolkit.parallel.sharded import total
from cltoolkit.strategies.needs import (
    classifier_of,
    is_among,
    refuse_tasks,
    require_chosen_weights,
)
from cltoolkit.strategies.rows import Tensors
from cltoolkit.strategies.step import only

__all__ = [
    "Attention",
    "Tensors",
    "Vit",
    "classifier_of",
    "grouped",
    "is_among",
    "join",
    "number_within",
    "only",
    "overlaid",
    "refuse_tasks",
    "require_chosen_weights",
    "total",
    "uploaded",
    "vit_in",
    "whole_number",
    "with_prefixes",
    "with_tokens",
]
