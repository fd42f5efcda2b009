"""The innermost loops, as LLVM vector code that compiles for any CPU.

Image rows are too short, and their channels too interleaved, for the compiler to vectorise well
by itself. All arguments are integers: addresses, strides in bytes, and counts.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from cltoolkit.base.jit import from_ir

BLOCK = 16  # pixels per call of `to_planes` and `mirror`
BLEND_BLOCK = 64  # values per call of `blend_rows`

_BYTE = ir.IntType(8)
_INT = ir.IntType(32)
_LONG = ir.IntType(64)
_FLOAT = ir.FloatType()
_FUSE = ("contract",)


def _load(builder: Any, address: Any, element: Any, lanes: int) -> Any:
    vector = ir.VectorType(element, lanes)
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)


def _store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _pick(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, len(lanes))(lanes))


def _spread(builder: Any, address: Any, lanes: int) -> Any:
    return _pick(builder, _load(builder, address, _FLOAT, 1), [0] * lanes)


def _at(builder: Any, address: Any, index: Any, stride: Any) -> Any:
    index, stride = (_LONG(v) if isinstance(v, int) else v for v in (index, stride))
    return builder.add(address, builder.mul(index, stride))


def _as_floats(builder: Any, pixels: Any) -> Any:
    return builder.uitofp(pixels, ir.VectorType(_FLOAT, pixels.type.count))


def _weighted_sum(builder: Any, weights: Any, taps: Any, lanes: int, read: Any) -> Any:
    total = cgutils.alloca_once_value(builder, ir.VectorType(_FLOAT, lanes)([0.0] * lanes))
    with cgutils.for_range(builder, taps) as loop:
        weight = _spread(builder, _at(builder, weights, loop.index, 4), lanes)
        term = builder.fmul(read(loop.index), weight, flags=_FUSE)
        builder.store(builder.fadd(builder.load(total), term, flags=_FUSE), total)
    return builder.load(total)


def _to_planes(channels: int, mirrored: bool) -> Any:
    def emit(builder: Any, source: Any, target: Any, plane_bytes: Any, normalisation: Any) -> None:
        """Interleaved uint8 pixels to one float plane per channel, times scale plus shift."""
        pixels = _load(builder, source, _BYTE, BLOCK * channels)
        order = range(BLOCK)[:: -1 if mirrored else 1]
        for channel in range(channels):
            values = _as_floats(
                builder, _pick(builder, pixels, [p * channels + channel for p in order])
            )
            scale = _spread(builder, _at(builder, normalisation, channel, 4), BLOCK)
            shift = _spread(builder, _at(builder, normalisation, 3 + channel, 4), BLOCK)
            values = builder.fadd(builder.fmul(values, scale), shift)
            _store(builder, values, _at(builder, target, channel, plane_bytes))

    return from_ir(emit)


def _mirror(channels: int) -> Any:
    def emit(builder: Any, source: Any, target: Any) -> None:
        """Interleaved uint8 pixels in reverse order."""
        pixels = _load(builder, source, _BYTE, BLOCK * channels)
        lanes = [p * channels + c for p in reversed(range(BLOCK)) for c in range(channels)]
        _store(builder, _pick(builder, pixels, lanes), target)

    return from_ir(emit)


grey_to_plane = _to_planes(1, False)
mirrored_grey_to_plane = _to_planes(1, True)
rgb_to_planes = _to_planes(3, False)
mirrored_rgb_to_planes = _to_planes(3, True)
mirror_grey = _mirror(1)
mirror_rgb = _mirror(3)


@from_ir
def blend_rows(
    builder: Any, source: Any, stride: Any, weights: Any, taps: Any, target: Any
) -> None:
    """A weighted sum of `taps` uint8 rows, as floats."""

    def read(tap: Any) -> Any:
        return _as_floats(
            builder, _load(builder, _at(builder, source, tap, stride), _BYTE, BLEND_BLOCK)
        )

    _store(builder, _weighted_sum(builder, weights, taps, BLEND_BLOCK, read), target)


@from_ir
def blend_pixels(
    builder: Any, source: Any, stride: Any, weights: Any, taps: Any, target: Any
) -> None:
    """A weighted sum of `taps` float pixels. It moves four values, whatever the stride."""

    def read(tap: Any) -> Any:
        return _load(builder, _at(builder, source, tap, stride), _FLOAT, 4)

    _store(builder, _weighted_sum(builder, weights, taps, 4, read), target)


@from_ir
def copy_bytes(builder: Any, source: Any, target: Any, count: Any) -> None:
    target, source = (builder.inttoptr(place, _BYTE.as_pointer()) for place in (target, source))
    cgutils.raw_memcpy(builder, target, source, count, 1)


@from_ir
def call(builder: Any, function: Any, *arguments: Any) -> Any:
    """Call the C function at an address. Unlike a ctypes function, this can be cached."""
    signature = ir.FunctionType(_LONG, [_LONG] * len(arguments))
    return builder.call(builder.inttoptr(function, signature.as_pointer()), arguments)
