"""Relations that do not hold yet. Each test fails once its fault is mended: then remove it."""

import pytest

import cltoolkit as cl
from tests import toys

pytestmark = [pytest.mark.slow, pytest.mark.xfail(strict=True, raises=AssertionError)]


def test_an_edited_loss_does_not_get_the_old_result(tmp_path):
    def weights(loss, **settings):
        strategy = type("Mine", (cl.strategies.Strategy,), {"loss": loss})()
        return toys.weights(toys.trainer(strategy, **settings))

    weights(lambda self, step: step.loss(), output=tmp_path)
    try:
        found = weights(lambda self, step: 2 * step.loss(), output=tmp_path)
    except cl.InputError:
        return
    assert toys.distance(found, weights(lambda self, step: 2 * step.loss())) == 0
