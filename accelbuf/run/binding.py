"""Binds a function to its arguments. `ab.jit` and `ab.plan` both start here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Sharding

from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.errors import UsageError
from accelbuf.memory.budgets import Budgets
from accelbuf.render.progress import waiting
from accelbuf.run import collector
from accelbuf.run.arguments import Chosen, Leaf, Role, describe, is_plain_array, with_statics
from accelbuf.run.compiler import Compiler
from accelbuf.run.constants import snapshot
from accelbuf.run.programs import Programs
from accelbuf.run.tracing import trace_call
from accelbuf.run.variables import variables_in
from accelbuf.tensor_type import tensor_type

Tree = tuple[Any, Any]  # positional and keyword arguments


@dataclass(frozen=True)
class Binding:
    """A function and its options: which arguments are static, donated or updated in place."""

    function: Callable[..., Any]
    name: str
    static: Chosen
    donate: Chosen
    inplace: bool
    atomic: bool = True
    has_out: bool = False

    def tree(self, args: Any, kwargs: dict[str, Any]) -> Tree:
        return with_statics(args, kwargs, self.static) if self.static else (args, kwargs)

    def base(self, tree: Tree, default: Sharding) -> Sharding:
        """The devices of the call, as a replicated sharding."""
        return describe(self.function, tree, default, planning=True)[1]

    @collector.paused()
    def programs(
        self,
        tree: Tree,
        base: Sharding,
        budgets: Budgets,
        *,
        spill_dir: Path | None,
        is_rehearsed: bool = False,
    ) -> Programs:
        """Traces the function for the devices of `base`, wherever its arguments are now.

        `spill_dir` is None under `ab.plan`, and then no data is read or copied.
        """
        if self.inplace and not tree[0]:
            raise UsageError(
                f"Under ab.inplace, {self.name} takes its state as the first argument."
            )
        leaves, own = describe(self.function, tree, base, planning=spill_dir is None)
        if spill_dir is None:
            leaves = self._as_called(tree, leaves)
        if own.device_set != base.device_set:
            leaves = [
                replace(x, type=x.type and tensor_type(x.type.shape, x.type.element, base))
                for x in leaves
            ]
        with waiting(f"Tracing {self.name}"):
            trace = trace_call(
                self.function,
                self.name,
                tree,
                leaves,
                base,
                inplace=self.inplace,
                budget=budgets.device,
            )
        if spill_dir is not None:
            own_inputs = trace.graph.inputs[len(trace.stored) + len(trace.plain) :]
            pairs = zip(trace.constants, own_inputs, strict=True)
            trace.constants = [
                snapshot(data, v.type, budgets.device, spill_dir) for data, v in pairs
            ]
        count = len(tree[0])
        chosen = (at for at, leaf in enumerate(leaves) if self.donate.has(leaf.argument, count))
        donated = [at for at in chosen if at not in trace.kept]
        is_for_plan = spill_dir is None
        compiler = Compiler(budgets.hardware, is_for_plan=is_for_plan, is_rehearsed=is_rehearsed)
        return Programs(trace, donated, compiler, budgets, atomic=self.atomic, has_out=self.has_out)

    def _as_called(self, tree: Tree, leaves: list[Leaf]) -> list[Leaf]:
        """For a plan with real buffers: treats arrays as plain arguments, unless they are state."""
        values, variables = jax.tree.leaves(tree), variables_in(tree)
        if not any(isinstance(value, TPUTensorBuffer) for value in values):
            return leaves
        return [
            leaf
            if not is_plain_array(value) or at in variables or (self.inplace and leaf.argument == 0)
            else replace(leaf, role=Role.PLAIN)
            for at, (value, leaf) in enumerate(zip(values, leaves, strict=True))
        ]
