"""The programs that copy a part of a resident array, as a schedule's `Slice` does."""

from typing import Any

import numpy as np

from accelbuf.dtypes import HostArray
from accelbuf.layout.lowering import lower
from accelbuf.layout.strided import Layout
from accelbuf.memory.device import kernels
from accelbuf.memory.device.compiling import Executable
from accelbuf.memory.transports.base import Transport
from accelbuf.scheduling.commands import Part
from accelbuf.tensor_type import TensorType


def kernel_for(
    transport: Transport, whole: TensorType, part: Part, layout: Layout, rows: HostArray | None
) -> tuple[Executable, list[Any]]:
    """The program that copies `part` out of its array at `layout`, and its index arguments."""
    view, starts = lower(layout, whole.raw_shape)
    pooled = transport.reuses_blocks
    if not part.rows:
        return kernels.copy_view(whole, view, part.type, pooled=pooled), [starts]
    shape = part.type.raw_shape[: len(part.type.raw_shape) - len(layout.shape) + 1]
    kernel = kernels.copy_rows(whole, view, shape, part.type, pooled=pooled)
    return kernel, [starts, None if rows is None else rows.astype(np.uint32)]


def slice_growth(transport: Transport, whole: TensorType, part: Part) -> int:
    return kernel_for(transport, whole, part, part.layout, None)[0].growth
