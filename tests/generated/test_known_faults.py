"""Relations that do not hold yet. cases.py leaves them out of its draws.

Each test fails once its fault is mended. Then remove it, and its line in `has_known_fault`.
"""

import pytest

import cltoolkit as cl
from tests import toys
from tests.generated import judge
from tests.generated.cases import Case, has_known_fault

pytestmark = [pytest.mark.slow, pytest.mark.xfail(strict=True, raises=AssertionError)]


@pytest.mark.parametrize(
    "case",
    [
        Case(source="png", output=True, change="pixels"),
        Case(source="bmp", output=True, change="pixels"),
        Case(source="tensors", output=True, change="pixels"),
        Case(source="list", output=True, change="pixels"),
    ],
    ids=repr,
)
def test_a_case_with_a_known_fault(case):
    if not has_known_fault(case):
        pytest.fail("cases.py draws such cases")
    assert judge.complaints([case]) == [None]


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
