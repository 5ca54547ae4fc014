"""Plain JAX functions that equal a primitive, made of operations that can be split.

Each is registered by a function that chooses its sizes. A part that is still too large is
decomposed again, so most decompositions only halve their problem.
"""

from accelbuf.planning.rules.decompositions import (  # noqa: F401
    control,
    fourier,
    matrices,
    ragged,
    random,
    shapes,
    sorting,
    sparse,
    windows,
)
from accelbuf.planning.rules.decompositions.table import DECOMPOSITIONS

__all__ = ["DECOMPOSITIONS"]
