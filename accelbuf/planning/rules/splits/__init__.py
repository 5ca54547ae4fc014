"""The splitting rules, which give primitives' tilings. Importing a file registers its rules."""

from accelbuf.planning.rules.splits import (  # noqa: F401
    batches,
    control,
    indexing,
    kernels,
    products,
    reductions,
    shapes,
    streaming,
    unmerged,
    windows,
)
from accelbuf.planning.rules.splits.control import is_repeatable
from accelbuf.planning.rules.tilings import RULES, tilings_of, true_tilings

__all__ = ["RULES", "is_repeatable", "tilings_of", "true_tilings"]
