"""Add a remedy to errors that torch raises for how the trainer runs a model."""

from collections.abc import Iterator
from contextlib import contextmanager

from cltoolkit.base.errors import InputError
from cltoolkit.training.checks.unoptimized import UnoptimizedParameterCheck

_NOT_DETERMINISTIC = " does not have a deterministic implementation"
_TWO_DEVICES = ("on the same device", "should be the same")


@contextmanager
def errors_explained(unoptimized: UnoptimizedParameterCheck) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        operator, is_not_deterministic, _ = str(error).partition(_NOT_DETERMINISTIC)
        if is_not_deterministic:
            raise InputError(
                f"train.deterministic is set, and torch has no deterministic {operator}. Set it "
                "to false, or change that layer: adaptive pooling to AvgPool2d, or a pretrained "
                "ViT's images to the size that it was trained at."
            ) from error
        if any(sign in str(error) for sign in _TWO_DEVICES) and (
            advice := unoptimized.on_the_host()
        ):
            raise InputError(advice) from error
        if _TWO_DEVICES[0] in str(error):
            error.add_note(
                "A tensor of your own goes to the step's device with .to(context.device)."
            )
        raise
