"""The numba kernels.

`geometry` draws each sample's crop, `render` makes its pixels, and `calls` runs effects on them.
"""

from cltoolkit.augment.kernels.byte_arrays import guard_compiles

guard_compiles()
