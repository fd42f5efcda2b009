"""SPDL: a pipeline of threads, around functions that release the GIL."""

import math
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import simplejpeg
import torch
from spdl.pipeline import PipelineBuilder

from benchmarks.peers.tuning import Options
from benchmarks.peers.workloads import BATCH, CPUS, Workload

CHUNK_BYTES = 2**19  # rows are normalised while they are still in the CPU's cache


def options(workload: Workload) -> Options:
    return {"workers": list(dict.fromkeys([CPUS, 2 * CPUS, 1]))}


def batches(workload: Workload, workers: int) -> Iterator[Any]:
    cv2.setNumThreads(0)
    source = workload.paths if workload.from_files else workload.pixels
    side, padding, channels = workload.side, workload.padding, workload.channels
    mean, std = (255 * np.float32(row).reshape(-1, 1, 1) for row in (workload.mean, workload.std))
    chunk = min(BATCH, max(CHUNK_BYTES // (4 * channels * side * side), 1))
    spare: deque[np.ndarray] = deque()

    def load(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        try:
            x = spare.pop()
        except IndexError:
            x = np.empty(workload.shape, np.float32)
        for start in range(0, BATCH, chunk):
            images = [_read(source[number]) for number in numbers[start : start + chunk].tolist()]
            crops = _padded_crops(images, padding) if padding else _resized_crops(images, side)
            rows = x[start : start + chunk]
            for row, crop in zip(rows, crops, strict=True):
                row[:] = (crop[:, ::-1] if random.random() < 0.5 else crop).transpose(2, 0, 1)
            rows -= mean
            rows *= 1 / std
        return x, numbers

    builder = PipelineBuilder().add_source(workload.order()).pipe(load, concurrency=workers)
    pipeline = builder.add_sink(2).build(
        num_threads=workers, max_failures=0, use_thread_output_queue=True
    )
    with pipeline.auto_stop():
        for x, numbers in pipeline:
            yield torch.from_numpy(x), torch.from_numpy(numbers)
            spare.append(x)


def _read(item: Any) -> np.ndarray:
    if not isinstance(item, str):
        return item
    with open(item, "rb", buffering=0) as file:
        return simplejpeg.decode_jpeg(file.read())


def _padded_crops(images: list[np.ndarray], padding: int) -> Iterator[np.ndarray]:
    side, _, channels = images[0].shape
    canvas = np.zeros((side + 2 * padding, side + 2 * padding, channels), np.uint8)
    middle, places = canvas[padding:-padding, padding:-padding], 2 * padding + 1
    for image in images:
        middle[:] = image
        top, left = divmod(int(random.random() * places**2), places)
        yield canvas[top : top + side, left : left + side]


def _resized_crops(images: list[np.ndarray], side: int) -> Iterator[np.ndarray]:
    for image in images:
        height, width, _ = image.shape
        for _ in range(10):  # RandomResizedCrop's rule
            area = height * width * random.uniform(0.08, 1)
            ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if rows <= height and columns <= width:
                top, left = random.randint(0, height - rows), random.randint(0, width - columns)
                image = image[top : top + rows, left : left + columns]
                break
        yield cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)
