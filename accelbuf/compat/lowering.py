"""What JAX says of the machine that it lowers a function for."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from accelbuf.compat import backend
from accelbuf.compat.backend import Device
from accelbuf.compat.meshes import no_mesh


class Target(NamedTuple):
    platform: str
    device: Device | None  # a device to compile for; None under `jax.export`
    shards: int  # how many devices the function runs on

    def base(self, jaxpr: Any) -> Sharding:
        """A replicated sharding to plan with. At lowering, only explicit mesh axes are known."""
        device = self.device or backend.default_device()
        avals = [*jaxpr.in_avals, *jaxpr.out_avals]
        meshes = (getattr(getattr(aval, "sharding", None), "mesh", None) for aval in avals)
        mesh = next((mesh for mesh in meshes if mesh is not None and mesh.explicit_axes), None)
        if mesh is None or mesh.size == 1:
            return backend.single_device(device)
        devices = np.reshape(device.client.devices()[: mesh.size], mesh.axis_sizes)
        return NamedSharding(Mesh(devices, mesh.axis_names, mesh.axis_types), PartitionSpec())


def target_of(context: Any) -> Target:
    """The platform and devices that JAX is lowering for, from a lowering rule's context."""
    module = context.module_context
    client = module.backend  # a compile-only client has no local devices
    device = (client.local_devices() or client.devices())[0] if client else None
    return Target(module.platforms[0], device, getattr(module.axis_context, "num_devices", 1))


@contextlib.contextmanager
def per_device(context: Any, is_alone: bool) -> Iterator[Any]:
    """Yields the lowering context, without its mesh if the code runs on one device (`is_alone`)."""
    if not is_alone:
        yield context
        return

    def plain(avals: Any) -> list[Any]:
        return [jax.core.ShapedArray(x.shape, x.dtype, x.weak_type) for x in avals]

    own = context.replace(avals_in=plain(context.avals_in), avals_out=plain(context.avals_out))
    with no_mesh():
        yield own
    if own.tokens_out is not None:  # ordered effects
        context.set_tokens_out(own.tokens_out)


def default_target() -> Target:
    return Target(jax.default_backend(), backend.default_device(), 1)
