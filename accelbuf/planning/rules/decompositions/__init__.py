"""Plain JAX functions that equal a primitive, made of operations that can be split.

Each is entered in a table beside the code that chooses its sizes. One that is still too large is
decomposed again, so most only halve their problem.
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
