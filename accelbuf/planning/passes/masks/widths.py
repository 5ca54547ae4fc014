"""Chooses the window widths to compile for a mask, and estimates how often each is used."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from accelbuf.planning.ir.sampling import SAMPLES, Samples
from accelbuf.planning.passes.masks.gates import Test

_MOST_WIDTHS = 7
_LEAST_GAIN = 0.02  # one more width is compiled only if it saves this share of the remaining work
_SHARES = np.array([1 / 64, 1 / 32, 3 / 64, 3 / 32, *(np.arange(1, 16) / 16)])
# The shares of the axis that a data-dependent mask is assumed to leave visible.
_BY_DATA = np.array([1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4])
_MULTIPLE = 16


class Widths(NamedTuple):
    sizes: tuple[int, ...]
    odds: tuple[float, ...]  # the chance of each size, then the whole axis, if data hides nothing


def widths_for(tests: Sequence[Test], samples: Samples) -> Widths:
    length = tests[0].value.shape[tests[0].axis]
    known = [x for x in (_visible(test, samples) for test in tests) if x is not None]
    needs = _needs(known)
    expected, weights = needs, np.ones(SAMPLES)
    if len(known) < len(tests):
        expected = np.minimum(needs[:, None], [*_BY_DATA, 1]).reshape(-1)
        weights = 1 / expected

    def work(shares: Sequence[float]) -> float:
        ladder = np.sort(shares)
        return float(weights @ ladder[np.searchsorted(ladder, expected)])

    chosen = [1.0]
    while len(chosen) <= _MOST_WIDTHS:
        best = min(_SHARES, key=lambda share: work([*chosen, share]))
        if work([*chosen, best]) > work(chosen) * (1 - _LEAST_GAIN):
            break
        chosen.append(best)
    ladder = np.sort(chosen)
    odds = np.bincount(np.searchsorted(ladder, needs), minlength=len(ladder)) / SAMPLES
    sizes = np.ceil(ladder[:-1] * length / _MULTIPLE).astype(int) * _MULTIPLE
    return Widths(tuple(sizes.tolist()), tuple(odds.tolist()))


def _visible(test: Test, samples: Samples) -> np.ndarray | None:
    """For each sampled tile, which evenly spaced positions are visible. None if data decides."""
    if (mask := samples.of(test.value)) is None:
        return None
    others = tuple(axis for axis in range(1, mask.ndim) if axis != test.axis + 1)
    return samples.thinned(test.is_visible(test.level(mask, others)))


def _needs(visible: Sequence[np.ndarray]) -> np.ndarray:
    """For each sampled tile, the share of the axis from its first visible position to its last."""
    seen = np.logical_and.reduce(np.broadcast_arrays(np.ones((SAMPLES, 1), bool), *visible))
    count = seen.shape[1]
    spanned = (count - seen[:, ::-1].argmax(1) - seen.argmax(1)) * seen.any(1)
    # The extra 1 allows for visible positions that lie between the sampled ones.
    shares: np.ndarray = np.minimum((spanned + 1) / max(count - 1, 1), 1)
    return shares
