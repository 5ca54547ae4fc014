"""For each splitting rule, a generator of small functions that use its primitive.

A generator takes a `Draw`, and gives a function and its arguments. It may give one that JAX
refuses to trace, such as `sin` of integers; another is then drawn.
"""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.extend.random import threefry2x32_p

from accelbuf.layout.blocks import decode_p, pack
from accelbuf.planning.ir.primitives import ELEMENTWISE

GENERATORS = {}
DTYPES = [np.float32, jnp.bfloat16, np.complex64, np.int32, np.int8, np.uint32, np.uint8, np.bool_]
MODES = ["clip", "fill", "promise_in_bounds"]


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def int(self, low, high):
        """Both ends included."""
        return int(self.rng.integers(low, high + 1))

    def ints(self, count, low, high):
        return tuple(self.int(low, high) for _ in range(count))

    def pick(self, options):
        return options[self.int(0, len(options) - 1)]

    def flag(self):
        return self.pick([False, True])

    def some(self, count):
        return tuple(at for at in range(count) if self.flag())

    def shape(self, least=1, most=3, empty=True):
        sizes = [1, 2, 3, 4, 5, 6, 7, 9] * 2 + [0] * empty
        return tuple(self.pick(sizes) for _ in range(self.int(least, most)))

    def array(self, shape=None, dtype=None, special=False):
        """Few distinct values, so that there are ties, and sums are exact in any order."""
        shape = self.shape() if shape is None else shape
        dtype = np.dtype(dtype or self.pick(DTYPES))
        values = self.rng.integers(-3, 4, shape)
        if dtype.kind == "c":
            values = values + 1j * self.rng.integers(-1, 2, shape)
        elif special and dtype.kind in "fV":
            odd = self.rng.choice([np.nan, np.inf, -np.inf, -0.0], shape)
            values = np.where(self.rng.random(shape) < 0.2, odd, values)
        return np.asarray(values > 0 if dtype.kind == "b" else values).astype(dtype)

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def indices(self, shape, size, wild=True):
        """With `wild`, some are just outside `size`, and some as far as their type allows."""
        limits = np.iinfo(dtype := self.pick([np.int32, np.uint32, np.int8, np.uint8, np.int16]))
        values = self.rng.integers(0, np.maximum(size, 1), shape)
        outside = self.rng.choice([limits.min, limits.max, max(-1, limits.min), 9], shape)
        return np.where(wild & (self.rng.random(shape) < 0.25), outside, values).astype(dtype)

    def keys(self, shape):
        return jax.random.wrap_key_data(self.rng.integers(0, 2**32, (*shape, 2), np.uint32))


def generates(*names):
    def enter(generator):
        GENERATORS.update({name: functools.partial(generator, name) for name in names})
        return generator

    return enter


def on_one_device(x):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))
    return lax.with_sharding_constraint(x, jax.sharding.NamedSharding(mesh, jax.P()))


def bound(name):
    return lambda x, y: getattr(lax, f"{name}_p").bind(x, y)


SPELLINGS = {
    "add_any": jax.grad(lambda x: (x * x).sum().real),
    "and": lax.bitwise_and,
    "convert_element_type": lambda x: x.real.astype(np.float16),
    "conj": jnp.conj,
    "regularized_incomplete_beta": lax.betainc,
    "copy": lambda x: jnp.array(x, copy=True),
    "eq_to": bound("eq_to"),
    "identity": lambda x: x.sum() + np.arange(5.0, dtype="f"),
    "integer_pow": lambda x: x**3,
    "le_to": bound("le_to"),
    "lt_to": bound("lt_to"),
    "name": lambda x: checkpoint_name(x, "x"),
    "not": lax.bitwise_not,
    "or": lax.bitwise_or,
    "polynomial": lambda x, a, b: lax.polynomial(x, [a, b]),
    "random_clone": lambda x: jax.random.key_data(jax.random.clone(jax.vmap(jax.random.key)(x))),
    "random_gamma_grad": lambda a, x: lax.random_gamma_grad(abs(a) + 1, abs(x) + 1),
    "reduce_precision": lambda x: lax.reduce_precision(x / 7, 5, 3),
    "select_n": lambda x, y: jnp.where(x == y, x, y),
    "sharding_constraint": on_one_device,
    "threefry2x32": lambda key, a, b: threefry2x32_p.bind(key, ~key, a, b),
    "xor": lax.bitwise_xor,
}


@generates(*ELEMENTWISE)
def elementwise(name, d):
    function = SPELLINGS.get(name) or getattr(lax, name)
    parameters = inspect.signature(function).parameters.values()
    count = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    shape, dtype = d.shape(), np.float32 if name.endswith("_to") else d.pick(DTYPES)
    others = [d.pick([shape, shape, (), tuple(d.pick([1, n]) for n in shape)]) for _ in range(3)]
    return function, *(d.array(each, dtype) for each in [shape, *others][:count])


@generates("bitcast_convert_type")
def bitcast(name, d):
    x, dtype = d.array((*d.shape(), 4)), d.pick([np.uint8, np.int32, np.uint16])
    return lambda x: lax.bitcast_convert_type(x, dtype), x


@generates("decode_blocks")
def decode(name, d):
    rows, format = d.int(2, 7), d.pick(["Q4_0", "Q8_0"])
    packed = pack(d.floats(rows * 2, 32), format).reshape(rows, -1)
    return lambda x: decode_p.bind(x, format=format), packed


@generates("random_seed", "random_wrap", "random_unwrap", "random_bits", "random_split")
@generates("random_fold_in", "random_gamma", "random_poisson")
def keys(name, d):
    def draw(key, n):
        made = [jax.random.key(n), jax.random.split(key, 3), jax.random.fold_in(key, n)]
        data = [jax.random.key_data(each) for each in made]
        wrapped = jax.random.wrap_key_data(data[0])
        if name in ("random_gamma", "random_poisson"):
            return getattr(jax.random, name.removeprefix("random_"))(key, n + 4.5, (2,))
        return data, jax.random.bits(wrapped, shape, width)

    batch, shape, width = d.shape(1, 2, False), d.shape(0, 2), d.pick([np.uint8, np.uint32])
    for _ in batch:
        draw = jax.vmap(draw)
    return draw, d.keys(batch), d.array(batch, np.int32)


@generates("sort", "approx_top_k", "top_k")
def ranking(name, d):
    x = d.array(special=name != "approx_top_k")
    axis, k, count = d.int(0, x.ndim - 1), d.int(1, 3), d.int(1, 2)
    if name == "sort":
        return lambda *xs: lax.sort(xs, axis, True, count), x, d.array(x.shape)
    if name == "top_k":
        return lambda x: lax.top_k(x, k), x
    return lambda x: lax.approx_max_k(x, k, axis), d.floats(*x.shape)


@generates("fft")
def fft(name, d):
    function = d.pick([jnp.fft.fft, jnp.fft.rfft, jnp.fft.irfft, jnp.fft.ifft2])
    return function, d.floats(*d.shape(2, 3, False))


MATRICES = {
    "cholesky": lambda a: lax.linalg.cholesky(a @ a.mT + 3 * jnp.eye(3)),
    "geqrf": lambda a: jnp.linalg.qr(a, mode="raw"),
    "householder_product": lambda a: lax.linalg.householder_product(a, a[..., 0]),
    "lu_pivots_to_permutation": lambda a: lax.linalg.lu_pivots_to_permutation(
        lax.linalg.lu(a)[1], 3
    ),
    "ormqr": lambda a: lax.linalg.ormqr(a, a[..., 0], a),
    "symmetric_product": lambda a: lax.linalg.symmetric_product(a, a, alpha=2.0, beta=3.0),
    "tridiagonal_solve": lambda a: lax.linalg.tridiagonal_solve(
        a[..., 0], a[..., 1] + 9, a[..., 2], a
    ),
}


@generates(*MATRICES, "eig", "eigh", "hessenberg", "lu", "qr", "schur", "svd", "tridiagonal")
def matrices(name, d):
    return MATRICES.get(name) or getattr(lax.linalg, name), d.floats(*d.shape(1, 2, False), 3, 3)


@generates("triangular_solve")
def triangular_solve(name, d):
    options = {n: d.flag() for n in ("left_side", "lower", "transpose_a", "unit_diagonal")}
    batch, b = d.shape(0, 1, False), (3, 5) if options["left_side"] else (5, 3)
    a = d.floats(*batch, 3, 3) + 5 * np.eye(3, dtype="f")
    return functools.partial(lax.linalg.triangular_solve, **options), a, d.floats(*batch, *b)


@generates("broadcast_in_dim")
def broadcast(name, d):
    shape = d.shape()
    axes = d.some(len(shape))
    x = d.array(tuple(d.pick([1, shape[axis]]) for axis in axes))
    return lambda x: lax.broadcast_in_dim(x, shape, axes), x


@generates("optimization_barrier")
def barrier(name, d):
    return lax.optimization_barrier, d.array()


@generates("iota", "empty")
def made_of_nothing(name, d):
    shape, dtype = d.shape(), d.pick(DTYPES)
    axis = d.int(0, len(shape) - 1)
    return (
        lambda: (
            lax.empty(shape, dtype) if name == "empty" else lax.broadcasted_iota(dtype, shape, axis)
        ),
    )


@generates("transpose", "reshape", "squeeze", "unstack", "stack", "split", "tile", "rev")
def rearrangement(name, d):
    x = d.array()
    axis, order, axes = d.int(0, x.ndim - 1), d.rng.permutation(x.ndim), d.some(x.ndim)
    new = d.pick([(-1,), (-1, 2), (2, -1), (x.shape[0], 1, -1), x.shape[::-1], (3, 2, -1)])
    reps = d.ints(x.ndim, 1, 2)
    return {
        "transpose": lambda x: x.transpose(order),
        "reshape": lambda x: x.reshape(new),
        "squeeze": lambda x: jnp.expand_dims(x, axis).squeeze(),
        "unstack": lambda x: jnp.unstack(x, axis=axis),
        "stack": lambda x: jnp.stack([x, x[::-1]], axis),
        "split": lambda x: jnp.array_split(x, 3, axis),
        "tile": lambda x: jnp.tile(x, reps),
        "rev": lambda x: jnp.flip(x, axes),
    }[name], x


@generates("slice", "pad", "concatenate")
def shifted(name, d):
    x = d.array()
    if name == "slice":
        starts, strides = d.ints(x.ndim, 0, 2), d.ints(x.ndim, 1, 3)
        limits = [size - d.int(0, 1) for size in x.shape]
        return lambda x: lax.slice(x, starts, limits, strides), x
    if name == "pad":
        config = [(d.int(-2, 7), d.int(-2, 7), d.pick([0, 0, 1])) for _ in x.shape]
        return lambda x, fill: lax.pad(x, fill, config), x, d.array((), x.dtype)
    axis = d.int(0, x.ndim - 1)
    shapes = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in d.ints(d.int(1, 3), 0, 8)]
    return lambda *xs: lax.concatenate(xs, axis), x, *(d.array(each, x.dtype) for each in shapes)


@generates(*(f"reduce_{n}" for n in ("sum", "prod", "max", "min", "and", "or", "xor")), "reduce")
def reduction(name, d):
    x = d.array(special=name != "reduce_prod")
    axes = d.some(x.ndim)
    if name == "reduce":
        starts = np.ones((), x.dtype), np.zeros((), x.dtype)
        both = lambda a, b: (lax.max(a[0], b[0]), lax.min(a[1], b[1]))  # noqa: E731
        return lambda x: lax.reduce((x, x), starts, both, axes), x
    return lambda x: getattr(lax, name)(x, axes), x


@generates("argmax", "argmin")
def position(name, d):
    x, dtype = d.array(special=True), d.pick([np.int32, np.uint8])
    axis = d.int(0, x.ndim - 1)
    return lambda x: getattr(lax, name)(x, axis, dtype), x


@generates("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def cumulative(name, d):
    x, reverse = d.array(None, np.float32 if "log" in name else None, "cumm" in name), d.flag()
    axis = d.int(0, x.ndim - 1)
    return lambda x: getattr(lax, name)(x, axis, reverse), x


@generates("dot_general")
def product(name, d):
    sizes, dtype = dict(zip("abcde", d.shape(5, 5), strict=True)), d.pick(DTYPES)
    formula = d.pick(
        ["ab,bc->ac", "a,a->", "abc,adc->abd", "abc,cbd->ad", "ab,c->abc", "cab,bda->acd"]
    )
    wanted = d.pick([None, None, np.float32, np.int32])
    wanted = None if np.dtype(dtype).kind == "c" else wanted  # older XLA has no such product
    operands = [
        d.array([sizes[c] for c in each], dtype) for each in formula.split("->")[0].split(",")
    ]
    return functools.partial(jnp.einsum, formula, preferred_element_type=wanted), *operands


def in_any_form(d, function, *args):
    """The function itself, or as `vmap` or `grad` rewrite it."""
    form = d.pick(["plain", "plain", "vmap", "grad"])
    if form == "vmap":
        axes = [d.pick([0, None]) for _ in args]
        axes[d.int(0, len(args) - 1)] = 0
        stacked = [
            x if a is None else np.stack([x, x[::-1] if x.ndim else x, x])
            for x, a in zip(args, axes, strict=True)
        ]
        return jax.vmap(function, axes), *stacked
    if form == "grad":
        floats = tuple(at for at, x in enumerate(args) if x.dtype == np.float32)
        return jax.grad(lambda *xs: (function(*xs) ** 2).sum(), floats), *args
    return function, *args


@generates("conv_general_dilated")
def convolution(name, d):
    rank, groups, dtype = d.int(1, 2), d.pick([1, 1, 2, 3]), d.pick([np.float32] * 3 + DTYPES)
    options = {
        "window_strides": d.ints(rank, 1, 3),
        "padding": [d.ints(2, -1, 3) for _ in range(rank)],
        "lhs_dilation": [d.pick([1, 1, 2]) for _ in range(rank)],
        "rhs_dilation": d.ints(rank, 1, 2),
        "feature_group_count": groups,
    }
    x = d.array((d.int(1, 3), 2 * groups, *d.ints(rank, 5, 11)), dtype)
    kernel = d.array((groups * d.int(1, 3), 2, *d.ints(rank, 1, 3)), dtype)
    return in_any_form(d, functools.partial(lax.conv_general_dilated, **options), x, kernel)


@generates("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min")
@generates("select_and_gather_add", "select_and_scatter_add")
def pooling(name, d):
    x = d.array(d.ints(d.int(1, 3), 4, 9), np.float32 if name.startswith("select") else None)
    window = d.ints(x.ndim, 1, 3)
    strides = d.pick([window, d.ints(x.ndim, 1, 3)])
    padding = [d.pick([(0, 0), d.ints(2, 0, 2)]) for _ in x.shape]
    dilations = [[d.pick([1, 1, 1, 2]) for _ in x.shape] for _ in range(2)]
    low, high = (-np.inf, np.inf) if x.dtype.kind in "fV" else (-128, 127)
    start, function = {
        "reduce_window": (1, lambda a, b: a * b),
        "reduce_window_sum": (0, lax.add),
        "reduce_window_min": (high, lax.min),
    }.get(name, (low, lax.max))

    def pool(x):
        first = np.array(start).astype(x.dtype)
        extra = () if name == "select_and_scatter_add" else dilations
        return lax.reduce_window(x, first, function, window, strides, padding, *extra)

    if name == "select_and_gather_add":
        return lambda x, t: jax.jvp(pool, (x,), (t,)), d.floats(*x.shape), x
    return (jax.grad(lambda x: (pool(x) ** 2).sum()) if name.startswith("select") else pool), x


@generates("dynamic_slice", "dynamic_update_slice")
def dynamic(name, d):
    x = d.array()
    sizes = [d.pick([n, d.int(0, n)]) for n in x.shape]
    starts, is_constant = d.indices((x.ndim,), np.array(x.shape)), d.flag()
    options = {"allow_negative_indices": d.flag()}

    def run(x, update, given):
        at = list(starts if is_constant else given)
        if name == "dynamic_slice":
            return lax.dynamic_slice(x, at, sizes, **options)
        return lax.dynamic_update_slice(x, update, at, **options)

    return run, x, d.array(sizes, x.dtype), starts


def indexing(d, mode):
    """A table, index vectors into it, the size of each one's slice, and how their axes pair up."""
    x = d.array(d.shape(empty=False), d.pick([np.float32, *DTYPES]))
    indexed = tuple(map(int, d.rng.permutation(d.some(x.ndim) or (0,))))
    sizes = [
        d.pick([1, 1, n, d.int(1, n)] if a in indexed else [n, n, d.int(1, n)])
        for a, n in enumerate(x.shape)
    ]
    gone = tuple(a for a in range(x.ndim) if sizes[a] == 1 and d.int(0, 3))
    batch = d.shape(0, 2)
    limits = np.array([x.shape[a] - sizes[a] + 1 for a in indexed])
    indices = d.indices((*batch, len(indexed)), limits, mode != "promise_in_bounds")
    rank = len(batch) + x.ndim - len(gone)
    windows = tuple(sorted(map(int, d.rng.permutation(rank)[: x.ndim - len(gone)])))
    return x, indices, sizes, (windows, gone, indexed)


@generates("gather")
def gather(name, d):
    mode = d.pick(MODES)
    x, indices, sizes, axes = indexing(d, mode)
    numbers = lax.GatherDimensionNumbers(*axes)
    return in_any_form(d, lambda x, i: lax.gather(x, i, numbers, sizes, mode=mode), x, indices)


@generates("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def scatter(name, d):
    mode = d.pick(MODES)
    x, indices, sizes, axes = indexing(d, mode)
    read = functools.partial(
        lax.gather, dimension_numbers=lax.GatherDimensionNumbers(*axes), slice_sizes=sizes
    )
    updates = d.array(jax.eval_shape(read, x, indices).shape, x.dtype)
    function, numbers = getattr(lax, name.replace("-", "_")), lax.ScatterDimensionNumbers(*axes)
    if d.int(0, 3) == 0:  # one window, at a constant place
        where = tuple(slice(d.int(0, n // 2), d.int(n // 2 + 1, n)) for n in x.shape)
        method = {"scatter": "set", "scatter-sub": "subtract", "scatter-mul": "multiply"}.get(
            name, name[8:]
        )
        return lambda x, u: getattr(x.at[where], method)(u), x, d.array(x[where].shape, x.dtype)
    return in_any_form(
        d, lambda x, i, u: function(x, i, u, numbers, mode=mode), x, indices, updates
    )


@generates("scan")
def scan(name, d):
    reverse, mixes = d.flag(), d.int(0, 3) == 0

    def run(w, start, xs):
        def turn(carry, x):
            count, h = carry
            h = jnp.tanh(h @ w + x + jnp.arange(3.0)) + (h.mean() if mixes else count)
            return (count + 1, h), (h.T, count)

        return lax.scan(turn, (0, start), xs, reverse=reverse)

    rows = d.int(1, 7)
    args = d.floats(3, 3), d.floats(rows, 3), d.floats(d.int(1, 7), rows, 3)

    def layered(stack, shared, x):  # whose gradient has sums over the rows, carried and stacked
        def layer(x, w):
            return jnp.tanh(x @ w * 2 + w[0]) @ shared.T, None

        return (lax.scan(layer, x, stack, reverse=reverse)[0] ** 2).sum() + shared.sum()

    gradient = jax.grad(layered, (0, 1, 2)), d.floats(2, 3, 3) / 3, args[0] / 3, args[1]
    return d.pick([(run, *args), in_any_form(d, lambda *xs: run(*xs)[0][1], *args), gradient])


@generates("while", "cond")
def control(name, d):
    def halve(x, limit):
        return lax.while_loop(lambda s: s[1].sum() > limit, lambda s: (s[0] + 1, s[1] / 2), (0, x))

    def repeat(x, n):
        return lax.fori_loop(0, n.astype(int) + 2, lambda i, x: x * 2 + i, x)

    def choose(x, n):
        branches = [lambda x: (x + 1, x.T), lambda x: (x * n, -x.T), lambda x: (x - x.sum(0), x.T)]
        return lax.switch(n.astype(int), branches[: 2 + mixes], x)

    x, n, mixes = abs(d.floats(*d.shape(2, 3, False))), np.float32(d.int(1, 2)), d.flag()
    if name == "cond":
        return choose, x, n
    each = jax.vmap(halve, (0, None))
    return d.pick([repeat, halve, each, jax.vmap(each, (0, None))]), x, n


@generates("shifted_sum", "shifted_dot", "centred_squares")
def streaming(name, d):
    x = 30 * d.floats(*d.shape(2, 3, False))
    axis = d.int(0, x.ndim - 1)
    if name == "centred_squares":
        axes = d.some(x.ndim) or (axis,)
        return lambda x: x.var(axes), x + 1000
    x[d.rng.random(x.shape) < 0.4] = -np.inf
    if name == "shifted_sum":
        return lambda x: jax.nn.logsumexp(x, axis), x
    swap = d.pick([1, -1])
    contract = lambda x, v: jnp.tensordot(*(jax.nn.softmax(x, axis), v)[::swap], (axis, 0)[::swap])  # noqa: E731
    return contract, x, d.floats(x.shape[axis], 3)


@generates("unmerged")
def merged_columns(name, d):
    size, options = d.int(2, 4), {"lower": d.flag(), "left_side": d.flag()}
    a = d.floats(size, size) / 4 + 2 * np.eye(size, dtype="f")
    b = d.floats(d.int(2, 5), *(size, d.int(2, 5))[:: 1 if options["left_side"] else -1])
    return jax.vmap(functools.partial(lax.linalg.triangular_solve, **options), (None, 0)), a, b


@generates("pure_callback")
def callback(name, d):
    method, like = d.pick(["broadcast_all", "expand_dims"]), jax.ShapeDtypeStruct((3,), "f")

    def each(x, y):
        return jax.pure_callback(lambda x, y: np.cumsum(x, -1) * y, like, x, y, vmap_method=method)

    rows = jax.vmap(each, (0, None))
    if d.flag():
        return rows, d.floats(d.int(2, 6), 3), d.floats(3)
    return jax.vmap(rows), d.floats(4, d.int(2, 6), 3), d.floats(4, 3)


@generates("ffi_call")
def foreign(name, d):
    """LAPACK's Cholesky, which JAX registers as a foreign function when it first needs it."""
    jnp.linalg.cholesky(np.eye(2, dtype="f"))
    results = jax.ShapeDtypeStruct((3, 3), "f"), jax.ShapeDtypeStruct((), "i")
    layouts = {"input_layouts": [(1, 0)], "output_layouts": [(1, 0), ()]}
    call = jax.ffi.ffi_call("lapack_spotrf_ffi", results, vmap_method="broadcast_all", **layouts)
    a = d.floats(d.int(2, 7), 3, 3)
    return jax.vmap(lambda a: call(a, uplo=np.uint8(ord("L")))), a @ a.mT + np.eye(3, dtype="f")


@generates("pallas_call")
def kernel(name, d):
    def sums(x, y, out):
        out[...] = x[...].sum(0) * y[...] + pl.program_id(0)

    blocks = [pl.BlockSpec((2, 2), lambda at: (0, at)), pl.BlockSpec((2,), lambda at: (at,))]
    like, grid = jax.ShapeDtypeStruct((4,), "f"), {"in_specs": blocks, "out_specs": blocks[1]}
    call, axis = pl.pallas_call(sums, like, grid=(2,), interpret=True, **grid), d.int(0, 2)
    x = np.moveaxis(d.floats(d.int(2, 7), 2, 4), 0, axis)
    return jax.vmap(call, (axis, None)), x, d.floats(4)
