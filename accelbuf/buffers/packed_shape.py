"""The shape and format of a quantised array, which stand for it in `ab.plan` and `ab.load`."""

from dataclasses import dataclass

import numpy as np

from accelbuf.dtypes import Shape
from accelbuf.layout.element import Element


@dataclass(frozen=True)
class PackedShape:
    """The equivalent of `jax.ShapeDtypeStruct` for a block-quantised array."""

    shape: Shape
    format: str
    dtype = np.dtype(np.float32)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def raw(self) -> tuple[Shape, Element]:
        return self.shape, Element(self.dtype, format=self.format)
