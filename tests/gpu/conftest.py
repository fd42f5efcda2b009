import pytest

from tests.gpu.tools import without_tf32


@pytest.fixture(autouse=True)
def rounding_of_float32():
    with without_tf32():
        yield
