"""Decides whether a compiled call gets a view's whole storage, or only the elements it needs."""

from typing import NamedTuple

from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.compat import meshes
from accelbuf.dtypes import HostArray
from accelbuf.layout.lowering import lower
from accelbuf.layout.strided import Layout
from accelbuf.memory.operations import reading
from accelbuf.planning.passes.absorbing import Absorbable, Transposition
from accelbuf.run.programs import Form
from accelbuf.tensor_type import TensorType


class Route(NamedTuple):
    form: Form
    starts: HostArray | None = None
    excerpt: Layout | None = None  # the raw elements to upload, if not the whole storage


def _raw_layout(buffer: TPUTensorBuffer, how: Absorbable | None) -> Layout:
    return how.source(buffer._raw) if how else buffer._raw


def from_zero(buffer: TPUTensorBuffer, how: Absorbable | None) -> tuple[Layout | None, int]:
    """A view's raw layout rebased to offset 0, and that offset, for a cut call.

    The layout is None if the call takes the whole storage unchanged.
    """
    if buffer._layout is None:
        return None, 0
    layout = _raw_layout(buffer, how)
    if isinstance(how, Transposition) and layout == buffer._storage.type.raw_layout:
        return None, 0
    shift = layout.first if layout.size else layout.offset
    return Layout(layout.shape, layout.strides, layout.offset - shift), shift


def route(buffer: TPUTensorBuffer, dense: TensorType, how: Absorbable | None, budget: int) -> Route:
    """Decides how to pass a buffer to a whole call. `dense` is the type that the function sees."""
    storage, layout = buffer._storage, _raw_layout(buffer, how)
    whole = storage.type
    if buffer._layout is None:
        return Route(Form(dense))
    needed, rest = layout.compacted() if layout.size else (layout, layout)
    is_small = needed.size * 2 <= whole.raw_layout.size
    may_stay = storage.array is not None or (storage.has_earned_upload and whole.size > 0)
    apart = whole.device_bytes > budget // 2 or not may_stay
    apart = (is_small and apart) or whole.device_bytes > budget
    # Other processes may differ in what is resident, and must compile the same program.
    apart = apart and whole.sharding.is_fully_addressable
    if meshes.is_explicit(whole.sharding) or (apart and whole.is_sharded):
        reading.check_complete(storage)
        return Route(Form(dense), excerpt=layout)
    source = whole.kind.shaped(needed.shape) if apart else whole.kind
    view, starts = lower(rest if apart else layout, source.raw_shape)
    return Route(Form(source, view), starts if view.moves else None, needed if apart else None)
