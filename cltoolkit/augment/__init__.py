"""Transforms: reading them, translating them for the kernels, and running those."""
