"""The shape of a packed array, which stands for it in a plan or in `like`."""

from dataclasses import dataclass

import numpy as np

from accelbuf.dtypes import Shape
from accelbuf.layout.element import Element


@dataclass(frozen=True)
class PackedShape:
    """What a `jax.ShapeDtypeStruct` is to an array, this is to a packed one."""

    shape: Shape
    format: str
    dtype = np.dtype(np.float32)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def raw(self) -> tuple[Shape, Element]:
        return self.shape, Element(self.dtype, format=self.format)
