"""Replay buffers."""

from cltoolkit.memory.buffer import Buffer

__all__ = ["Buffer"]
