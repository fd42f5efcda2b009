"""Real parts that a machine may lack. Their tests skip, except in CI, where they fail."""

import importlib.util
import os

import pytest

FFCV_REMEDY = "apt-get install g++ pkg-config libopencv-dev libturbojpeg0-dev libgl1 && make test"


def require(present, remedy):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"to run this: {remedy}")


def require_ffcv():
    require(importlib.util.find_spec("ffcv"), FFCV_REMEDY)
