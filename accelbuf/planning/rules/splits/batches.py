"""Tilings along batch axes, for elementwise operations, sorts, FFTs, linear algebra and keys."""

from collections.abc import Iterator

import jax

from accelbuf.planning.ir.graph import Op
from accelbuf.planning.ir.primitives import ELEMENTWISE
from accelbuf.planning.rules.tilings import Tiling, rule, tiling, untouched

_PARAMS = {
    "convert_element_type": "new_dtype weak_type sharding",
    "conj": "input_dtype",
    "integer_pow": "y",
    "mul": "out_dtype",
    "name": "name",
    "polynomial": "unroll",
    "reduce_precision": "exponent_bits mantissa_bits",
    "round": "rounding_method",
    "sharding_constraint": "sharding layout context_mesh unconstrained_dims",
}
for _name in ELEMENTWISE:
    rule(_name, params=_PARAMS.get(_name, "accuracy"))(untouched)


def _leading(op: Op, count: int, *, exact: bool = False) -> Iterator[Tiling]:
    return untouched(op, range(count, len(op.outputs[0].shape)), exact=exact)


@rule("bitcast_convert_type", params="new_dtype")
@rule("random_seed", "random_wrap", params="impl")
@rule("random_unwrap")
def _recoding(op: Op) -> Iterator[Tiling]:
    return _leading(op, len(op.inputs[0].shape))


@rule("decode_blocks", params="format")
def _decoding(op: Op) -> Iterator[Tiling]:
    return _leading(op, len(op.inputs[0].shape) - 1)


@rule("sort", params="dimension is_stable num_keys")
def _sort(op: Op) -> Iterator[Tiling]:
    return untouched(op, [op.params["dimension"]])


@rule(
    "approx_top_k",
    params="""k reduction_dimension recall_target is_max_k reduction_input_size_override
    aggregate_to_topk""",
)
def _approximate_top_k(op: Op) -> Iterator[Tiling]:
    return untouched(op, [op.params["reduction_dimension"] % len(op.inputs[0].shape)])


@rule("fft", params="fft_type fft_lengths")
def _fft(op: Op) -> Iterator[Tiling]:
    return _leading(op, len(op.inputs[0].shape) - len(op.params["fft_lengths"]))


# Linear algebra needs exact tiles: an iterative algorithm might never converge on padding.


@rule("cholesky", "geqrf", "hessenberg", "householder_product", "lu")
@rule("eig", params="""compute_left_eigenvectors compute_right_eigenvectors enable_eigvec_derivs
      implementation use_magma""")  # fmt: skip
@rule("eigh", params="lower sort_eigenvalues subset_by_index algorithm")
@rule("qr", params="pivoting full_matrices use_magma")
@rule("schur", params="compute_schur_vectors sort_eig_vals select_callable")
@rule("svd", params="full_matrices compute_uv subset_by_index algorithm")
@rule("tridiagonal", params="lower")
@rule("ormqr", params="left transpose")
@rule("symmetric_product", params="alpha beta")
def _matrices(op: Op) -> Iterator[Tiling]:
    return _leading(op, len(op.inputs[0].shape) - 2, exact=True)


@rule("lu_pivots_to_permutation", params="permutation_size")
@rule("tridiagonal_solve", params="perturb_singular")
def _vectors(op: Op) -> Iterator[Tiling]:
    return _leading(op, len(op.inputs[0].shape) - 1, exact=True)


@rule("triangular_solve", params="left_side lower transpose_a conjugate_a unit_diagonal")
def _triangular_solve(op: Op) -> Iterator[Tiling]:
    yield from _matrices(op)
    each = len(op.inputs[1].shape) - (1 if op.params["left_side"] else 2)  # indexes the systems
    yield tiling(op, [None, each], each)


def is_default_key(dtype: object) -> bool:
    return bool(dtype == jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype)


@rule("random_bits", params="bit_width shape num_streams out_sharding")
@rule("random_split", params="shape out_sharding")
@rule("random_gamma", params="log_space out_sharding")
@rule("random_poisson", params="dtype out_sharding")
def _draws(op: Op) -> Iterator[Tiling]:
    """Tiles draws over a batch of threefry keys. A batch of `rbg` keys uses only its first."""
    keys, is_iterative = op.inputs[0], op.name in ("random_gamma", "random_poisson")
    if is_default_key(keys.dtype):
        yield from _leading(op, len(keys.shape), exact=is_iterative)


@rule("random_fold_in")
def _fold_in(op: Op) -> Iterator[Tiling]:
    if is_default_key(op.inputs[0].dtype):
        yield from untouched(op)
