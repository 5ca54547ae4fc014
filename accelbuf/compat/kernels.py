"""What JAX records of the batch that `vmap` gives to a callback, a foreign call or a kernel."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from accelbuf.compat.jaxprs import open_jaxpr


def batch_axes(source: Any) -> int:
    """How many leading axes `vmap` is known to have given to a callback or a foreign call.

    Its parameters do not say, so this counts the batching rules that it was traced under. If a
    `jit` stands between the two, the call keeps its first traceback, and none is known.
    """
    frames = source.traceback.frames if source is not None and source.traceback else ()
    return sum(frame.function_name == "ffi_batching_rule" for frame in frames)


def mapped_axes(params: Mapping[str, Any]) -> Iterator[tuple[int, list[int | None]]]:
    """Yields each Pallas grid axis that `vmap` added, and the matching axis of each array."""
    grid = params["grid_mapping"]
    is_plain = not (grid.num_index_operands or grid.num_dynamic_grid_bounds or params["mesh"])
    for along in grid.vmapped_dims if is_plain else ():
        axes = []
        for block in grid.block_mappings:
            index_map = open_jaxpr(block.index_map_jaxpr)[0]
            own = (a for a, atom in enumerate(index_map.outvars) if atom is index_map.invars[along])
            axes.append(next(own, None))
            if any(index_map.invars[along] in equation.invars for equation in index_map.eqns):
                return
        yield along, axes


def with_shorter_grid(
    params: Mapping[str, Any], along: int, size: int, inputs: Sequence[Any], outputs: Sequence[Any]
) -> dict[str, Any]:
    """The `pallas_call` parameters that change when grid axis `along` is shortened to `size`."""
    grid, blocks = params["grid_mapping"], []
    for block, shape in zip(grid.block_mappings, [*inputs, *outputs], strict=True):
        name = "array_aval" if hasattr(block, "array_aval") else "array_shape_dtype"
        blocks.append(
            dataclasses.replace(block, **{name: getattr(block, name).update(shape=shape)})
        )
    sizes = (*grid.grid[:along], size, *grid.grid[along + 1 :])
    avals = zip(params["out_avals"], outputs, strict=True)
    return {
        "grid_mapping": dataclasses.replace(grid, grid=sizes, block_mappings=tuple(blocks)),
        "out_avals": tuple(aval.update(shape=shape) for aval, shape in avals),
    }
