"""Tilings of callbacks, FFI calls and Pallas kernels, only along the axes that `vmap` added."""

import functools
from collections.abc import Iterator
from typing import Any

from accelbuf.compat import kernels
from accelbuf.planning.ir.graph import Op
from accelbuf.planning.rules.tilings import Tile, Tiling, rule, tiling


@rule("pure_callback", params="callback result_avals sharding vmap_method")
@rule(
    "ffi_call",
    params="""attributes custom_call_api_version has_side_effect input_layouts input_output_aliases
    legacy_backend_config output_layouts result_avals target_name vmap_method""",
)
def _foreign(op: Op) -> Iterator[Tiling]:
    """Tiles a callback or FFI call whose `vmap_method` promises to take any leading batch size."""

    def run(tile: Tile) -> list[Any]:
        avals = enumerate(op.params["result_avals"])
        return tile.bind(result_avals=tuple(x.update(shape=tile.shape(at)) for at, x in avals))

    if op.params["vmap_method"] in ("broadcast_all", "expand_dims") and op.outputs:
        for axis in range(kernels.batch_axes(op.source)):
            length = op.outputs[0].shape[axis]
            inputs = [axis if value.shape[axis] == length else None for value in op.inputs]
            yield tiling(op, inputs, axis, run, exact=True)


@rule(
    "pallas_call",
    params="""backend compiler_params cost_estimate debug grid_mapping input_output_aliases
    interpret jaxpr mesh metadata name out_avals""",
)
def _pallas(op: Op) -> Iterator[Tiling]:
    def run(along: int, tile: Tile) -> list[Any]:
        shapes = [x.shape for x in tile.operands], list(map(tile.shape, range(len(op.outputs))))
        return tile.bind(**kernels.with_shorter_grid(op.params, along, tile.size, *shapes))

    for along, axes in kernels.mapped_axes(op.params):
        inputs, outputs = axes[: len(op.inputs)], axes[len(op.inputs) :]
        if outputs and None not in outputs:
            yield tiling(op, inputs, outputs, functools.partial(run, along), exact=True)
