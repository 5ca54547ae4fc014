"""The splitting rules. Importing a file enters its rules in the table."""

from accelbuf.planning.rules.splits import (  # noqa: F401
    batches,
    control,
    indexing,
    products,
    reductions,
    shapes,
    streaming,
    windows,
)
from accelbuf.planning.rules.splits.control import is_repeatable
from accelbuf.planning.rules.ways import RULES, true_ways, ways_of

__all__ = ["RULES", "is_repeatable", "true_ways", "ways_of"]
