"""Updates the allocator's state when a call is admitted, and when it is dispatched or given up.

These functions are called under the pool's lock. `Memory.settle` later retires the call.
"""

from collections.abc import Sequence

import jax

from accelbuf.memory.allocator import holds
from accelbuf.memory.allocator.calls import Call
from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.allocator.storage import Storage
from accelbuf.tensor_type import TensorType


def begin(memory: Memory, call: Call, inputs: list[Storage], unclaimed: int) -> None:
    """Queues an admitted call, and charges the `unclaimed` bytes that no idle block covers."""
    is_repeat = inputs == memory.last_inputs  # if so, the LRU order is already right
    for account in call.accounts:
        account.charge(unclaimed)
        if not is_repeat:
            account.policy.touch(inputs)
    for storage in inputs:
        storage.call = call
    if call.missing or call.blocks or call.evicted_for:
        memory.last_inputs = ()
    else:
        memory.last_inputs = inputs
    if not call.missing:
        call.given = [storage.array for storage in inputs]
    memory.running.append(call)


def commit(
    memory: Memory,
    call: Call,
    types: Sequence[TensorType],
    arrays: Sequence[jax.Array],
    donated: Sequence[Storage] = (),
    into: Sequence[Storage | None] = (),
    fate: str | None = None,
) -> list[Storage]:
    """Records a dispatched call's results as storages. `launch` explains `into` and `fate`."""
    for storage in donated:
        if storage.array is not None:
            memory.delist(storage)
            call.charge += storage.type.device_bytes
        storage.detach()
    outputs = [Storage(memory, type, None, arrays[at], call) for at, type in enumerate(types)]
    new = outputs
    if into:
        new = [made for made, target in zip(outputs, into, strict=True) if target is None]
        for at, target in enumerate(into):
            if target is not None:
                if not target.read_only:  # a CachedTensor's host copy is already up to date
                    memory.drop_lower(target)
                target.renew(types[at], arrays[at], call)
                memory.enlist(target, crowded=call.crowds(target.type))
                outputs[at] = target
    memory.live.update(new)
    if call.evicted_for:
        for storage in new:
            memory.enlist(storage, crowded=call.crowds(storage.type))
    else:
        for account in call.accounts:
            account.policy.add_all(new)
    call.charge -= sum([type.device_bytes for type in types])
    call.arrays, call.outputs, call.given, call.dispatched = arrays, outputs, (), True
    for storage in donated:
        if storage.array is None and (fate or storage.lower is None):
            memory.end(storage, fate or "was donated")
        holds.unhold(memory, storage)
    for storage in outputs if memory.closed else ():
        memory.end(storage, "was freed: its pool is closed", reuse=False)
    if memory.waiting:
        memory.notify()
    return outputs


def withdraw(memory: Memory, call: Call, inputs: Sequence[Storage] = ()) -> None:
    """Ends an admitted call that runs nothing on the device, such as a plain upload."""
    call.dispatched, call.given = True, ()
    # An input's latest call stays queued, so that waiting for it also waits for earlier users.
    if not call.done and all(storage.call is not call for storage in inputs):
        memory.running.remove(call)
        memory.retire(call)
    memory.settle()
