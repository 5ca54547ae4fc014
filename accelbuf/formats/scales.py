"""Applies the scales stored beside 8-bit weights. Without them, a cast's values are too large."""

import math
import re
from collections.abc import Collection, Mapping

import ml_dtypes
import numpy as np

from accelbuf.dtypes import HostArray, Shape, is_float
from accelbuf.errors import StorageError
from accelbuf.formats.entry import Entry
from accelbuf.layout.element import Element
from accelbuf.layout.strided import Layout
from accelbuf.memory.tiers.boxed import Boxed, Viewed, within
from accelbuf.memory.tiers.media import Sequential, chunks, inside
from accelbuf.tensor_type import Box

_FLOAT32 = np.dtype(np.float32)
_USUAL_BLOCK = 128
_BESIDE_WEIGHT = ("scale", "scale_weight", "qscale_weight")
_WEIGHT = re.compile(r"(?<!scale_)(weight|kernel|embeddings?|_proj)$|^(_data|qvalue)$")
_SIGN_OF_SCALING = re.compile(r"scal|zero|scb|absmax|amax|g_idx", re.IGNORECASE)
# Names of tensors that do not affect a weight's values: a bias, or the scale of an activation.
_HARMLESS = re.compile(
    r"(.*_)?bias$|weight_shape$|scale_input$|(input|output|act|activation|prob|[kvq]|kv|kv_cache)_"
    r"(global_)?(scale|scaling|zero|amax|quantizer)"
)


class Scales:
    """Finds and applies the scales of 8-bit tensors. It looks up by source, so views work too."""

    def __init__(self, entries: Mapping[str, Entry], taken: Collection[Sequential]) -> None:
        """`taken` has the sources that the caller loads. Scales among those are not applied."""
        self._entries, self._taken = entries, taken
        self._names = {e.source: name for name, e in entries.items() if _is_narrow(e.element)}
        self._stored = set(self._names.values())
        self._below: dict[str, list[str]] = {}  # the names under each module, and under each tensor
        for name in entries if self._names else ():
            self._below.setdefault(name.rpartition(".")[0], []).append(name)
        self.applied: set[str] = set()

    def scaled(self, source: Sequential) -> Sequential:
        """`source` multiplied by its scale, as float32, or unchanged if it has none to apply."""
        if isinstance(source, Viewed) and isinstance(source.source, Sequential):
            whole = self.scaled(source.source)
            return source if whole is source.source else Viewed(whole, source.layout, whole.dtype)
        if (name := self._names.get(source)) is None or not self._is_unapplied(name):
            return source
        found = self._companions(name)
        weight, scale = self._entries[name], self._entries[found[0]]
        blocks = _blocks(weight.shape, scale.shape) if found[0] in _known_names(name) else None
        is_number = is_float(scale.element.dtype) or scale.element.dtype == np.uint8
        if len(found) > 1 or blocks is None or not is_number or weight.layout is not None:
            forms = " and ".join(f"{each!r} of shape {self._entries[each].shape}" for each in found)
            raise StorageError(
                f"Tensor {name!r} of shape {weight.shape} is stored in 8 bits beside {forms}, "
                "which accelbuf does not understand, so a cast could give wrong values. It applies "
                "one scale for the tensor, for each row or for each block. Load them with no cast, "
                "or list them all in `like`, and decode inside ab.jit."
            )
        self.applied.add(found[0])
        return _Scaled(weight, scale, blocks)

    def check_computed(self, name: str, element: Element) -> None:
        """Refuses to cast 8-bit values that `pick` computed, since their scale cannot be found."""
        alike = (x for x in self._stored if self._entries[x].element == element)
        if scaled := next(filter(self._is_unapplied, alike), None):
            raise StorageError(
                f"For {name!r}, pick gave new {element} values, and tensors such as {scaled!r} "
                "need a scale. Return a view or a reshape of the tensor, or apply its scale."
            )

    def _is_unapplied(self, name: str) -> bool:
        return any(self._entries[x].source not in self._taken for x in self._companions(name))

    def _companions(self, name: str) -> list[str]:
        """The tensors that may be needed to decode tensor `name`, such as scales and zero points.

        For a weight, that is every tensor of its module that is not known to be harmless. For other
        8-bit data, such as images, it is only those whose names suggest scaling.
        """
        module, _, own = name.rpartition(".")
        beside = {x: x.rpartition(".")[2] for x in self._below[module] if x != name}
        if not _WEIGHT.search(own):
            is_fp8 = is_float(self._entries[name].element.dtype)
            beside = {x: last for x, last in beside.items() if is_fp8 or last.startswith(f"{own}_")}
            beside = {x: last for x, last in beside.items() if _SIGN_OF_SCALING.search(last)}
        # A module may hold several weights, each with companions that start with its name.
        others = [x for x in self._below[module] if x in self._stored or _WEIGHT.search(x)]
        others = [x for x in others if not (x.startswith(name) or _SIGN_OF_SCALING.search(x))]
        theirs = tuple(f"{other}_" for other in others)
        found = [
            other
            for other, last in beside.items()
            if other.startswith(name) or not (other in others or other.startswith(theirs))
            if not _HARMLESS.match(last)
        ]
        return found + self._below.get(name, [])


def ones_like(entry: Entry) -> Entry:
    """Ones to replace a scale that has been applied, so that applying it again does no harm."""
    return Entry(entry.shape, Element(_FLOAT32), _Ones(_FLOAT32))


def _is_narrow(element: Element) -> bool:
    return not (element.format or element.is_key) and element.dtype.itemsize == 1


def _known_names(weight: str) -> list[str]:
    """The names that the scale of `weight` may have. Each is a multiplier, even `_scale_inv`."""
    beside = [weight.removesuffix("weight") + name for name in _BESIDE_WEIGHT]
    return [f"{weight}_scale", f"{weight}_scale_inv", *beside]


def _blocks(shape: Shape, counts: Shape) -> Shape | None:
    """How many elements share a scale along each axis. None if the shapes do not determine it."""
    counts = () if math.prod(counts) == 1 else counts
    if len(counts) > len(shape) or 0 in counts:
        return None
    blocks = []
    for size, count in zip(shape, counts + (1,) * len(shape), strict=False):
        # Blocks divide the axis evenly, or else are a power of two long, with a shorter last one.
        power = 1 << (-(-size // count) - 1).bit_length()
        options = {power} if count > 1 and -(-size // power) == count else set()
        options |= {max(size // count, 1)} if size % count == 0 else set()
        if len(options) != 1 and _USUAL_BLOCK not in options:
            return None
        blocks.append(_USUAL_BLOCK if _USUAL_BLOCK in options else options.pop())
    return tuple(blocks)


class _Scaled(Boxed):
    def __init__(self, weight: Entry, scale: Entry, blocks: Shape) -> None:
        super().__init__(weight.shape, _FLOAT32)
        self._weight, self._scale, self._blocks = weight.source, scale.in_order, blocks
        self.files = weight.source.files | scale.source.files
        pairs = zip(weight.shape, blocks, strict=True)
        self._scales = Layout.dense(tuple(-(-size // block) for size, block in pairs))

    def fill(self, box: Box, out: HostArray) -> None:
        for part in chunks(self.shape, _FLOAT32.itemsize, box):
            values = self._weight.get(self.whole.indexed(part), self._weight.dtype)
            target = inside(out, within(part, box))
            np.multiply(values.astype(_FLOAT32), self._factors(part), out=target)

    def _factors(self, box: Box) -> HostArray:
        lines = [np.arange(p.start, p.stop) // n for p, n in zip(box, self._blocks, strict=True)]
        needed = tuple(slice(int(line[0]), int(line[-1]) + 1) for line in lines)
        factors = self._scale.get(self._scales.indexed(needed), self._scale.dtype)
        if factors.dtype == np.uint8:  # the bits of a power of two, as MXFP8 stores it
            factors = factors.view(ml_dtypes.float8_e8m0fnu)
        factors = factors.astype(_FLOAT32)
        for axis, line in enumerate(lines):
            if factors.shape[axis] > 1:
                factors = factors.take(line - line[0], axis)
        return factors


class _Ones(Sequential):
    def read_run(self, start: int, out: HostArray) -> None:
        out[...] = 1
