"""Chooses which of a program's inputs are best left on the device from one call to the next."""

import heapq

from accelbuf.hardware import Hardware
from accelbuf.planning.ir.program import Compute, Program, TensorId
from accelbuf.planning.rules.costs import compute_seconds


def priorities(program: Program, hardware: Hardware) -> dict[TensorId, int]:
    """Gives each used input a positive priority. Those with the highest should stay resident.

    A step's uploads overlap the step before it, and any excess stalls the device. So the next input
    to keep always belongs to the step that stalls longest. However many are kept, the uploads of
    the rest are then spread evenly through the call.
    """
    work, unseen = program.work, set(program.inputs)
    brought: list[list[TensorId]] = []  # the inputs that each step is the first to use
    heap, cover = [], 0.0

    def size(id: TensorId) -> int:
        return program.types[id.index].device_bytes

    for position, step in enumerate(work):
        ids = sorted((id for id in dict.fromkeys(step.inputs) if id in unseen), key=size)
        unseen.difference_update(ids)
        brought.append(ids)
        exposed = sum(map(size, ids)) - cover * hardware.link_bandwidth
        if ids:  # the first step sorts first, since no earlier step can hide its uploads
            heap.append((position > 0, -round(exposed), _scattered(position), position))
        cover = compute_seconds(step.graph, hardware) if isinstance(step, Compute) else 0.0
    heapq.heapify(heap)
    order: list[TensorId] = []
    while heap:
        is_later, hidden, tie, position = heapq.heappop(heap)
        order.append(brought[position].pop())
        if brought[position]:
            heapq.heappush(heap, (is_later, hidden + size(order[-1]), tie, position))
    return {id: len(order) - at for at, id in enumerate(order)}


def _scattered(position: int) -> int:
    """Reverses the bits of `position`, as a tie-break that spreads choices evenly over steps."""
    return int(f"{position:032b}"[::-1], 2)
