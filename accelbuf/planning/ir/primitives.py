"""JAX's primitives, grouped by kind. `rules/` says how each can run in tiles."""

from accelbuf.planning.ir.graph import IDENTITY


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


TRANSCENDENTAL = _names("""
    acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 igamma igamma_grad_a igammac
    lgamma log log1p log2 log2p1 logistic polygamma pow random_gamma_grad
    regularized_incomplete_beta rsqrt sin sinh sinpi sqrt tan tanh tanpi zeta
""")
PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "shifted_dot"})
HASHES = _names("threefry2x32")
COPIES = _names("copy name random_clone stop_gradient") | {IDENTITY}
NAN_IF = "nan_if"  # our own; see `rules.updates.nan_if`
ELEMENTWISE = (TRANSCENDENTAL | HASHES | COPIES | {NAN_IF}) | _names("""
    abs add add_any and ceil clamp clz complex conj convert_element_type div eq eq_to floor fma
    fmuladd ge gt imag integer_pow is_finite le le_to lt lt_to max min mul mulhi ne neg nextafter
    not one_minus_square or polynomial population_count real reduce_precision rem round
    select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign square
    sub xor
""")
REDUCTIONS = _names("""
    argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
""")
REARRANGEMENTS = _names("broadcast_in_dim decode_blocks empty iota reshape rev squeeze transpose")
LIGHT = ELEMENTWISE | REARRANGEMENTS | _names("bitcast_convert_type random_unwrap slice")
CONTROL = _names("cond scan while")
KERNELS = _names("ffi_call pallas_call pure_callback")  # opaque code, which the planner cannot read
CHECKPOINTS = _names("checkpoint remat2")
BOUNDED = "accelbuf_bounded"
CALLS = CHECKPOINTS | {"jit", BOUNDED}  # they only run the jaxpr that they hold

_BY_PARTS = "apply it to parts with jax.lax.map, or with jax.vmap and no jax.jit in between"
_CALLBACK = "it calls Python with whole arrays", _BY_PARTS
_KERNEL = "it is a custom kernel", _BY_PARTS
_RAGGED = "only the forms of lax.ragged_dot run by group", "write it with lax.ragged_dot"
_SHARDED = "it works across devices", "apply it to parts with jax.lax.map"
_STATE = "it uses a token or a reference", "pass the state as arrays"
_GENERATOR = "only the default generator can draw in tiles", "make the key by jax.random.key(seed)"
NOT_PARTITIONABLE = (
    "with jax_threefry_partitionable off, each random bit depends on the shape of the whole draw",
    "turn that setting on, which changes the numbers drawn",
)
_REJECTION = (
    "it draws all its samples from one key, by rejection",
    "draw them with jax.vmap over keys from jax.random.split",
)
_MATRIX = "it needs a whole matrix", "use an iterative method, or a smaller matrix"
_SPARSE = "it needs a whole sparse array", "convert it on the host, and keep to products"
_RAW = "it is a part of JAX's own machinery", "apply it to parts with jax.lax.map"

# For error messages: why each primitive cannot be split further, and what the user can do.
LIMITS: dict[str, tuple[str, str]] = {
    name: limit
    for limit, names in {
        _CALLBACK: "check debug_callback debug_print inspect_sharding io_callback pure_callback",
        _KERNEL: """bias_bwd bias_fwd call_exported core_map cudnn_fusion custom_partitioning
            dot_general_ext dot_product_attention_bwd dot_product_attention_bwd_wrapper
            dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper
            dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper
            dot_product_attention_fwd dot_product_attention_fwd_wrapper ffi_call pallas_call
            scaled_dot scaled_matmul scaled_matmul_wrapper""",
        _RAGGED: "ragged_dot_general",
        _SHARDED: """all_gather all_gather_done all_gather_invariant all_gather_reduced
            all_gather_reduced_start all_gather_start all_to_all all_to_all_done all_to_all_start
            axis_index full_to_shard pbroadcast pbroadcast_done pbroadcast_dynamic pbroadcast_start
            pgather pmax pmax_scatter pmin pmin_scatter ppermute ppermute_done ppermute_start precv
            preduced psend psum psum_done psum_invariant psum_invariant_start psum_start pvary pxor
            ragged_all_to_all reduce_scatter reduce_scatter_done reduce_scatter_start
            reduced_vary_cast reduced_vary_cast_p shard_map shard_to_full unreduced_pmax
            unreduced_pmin unreduced_psum unreduced_psum_start unreduced_reduce_scatter
            unreduced_reduce_scatter_start vary_unreduced_cast vary_unreduced_cast_p xla_pmap""",
        _STATE: """accum_grad_in_ref addupdate after_all box_get box_set create_linear create_token
            empty_ref free_ref freeze get log_extend log_read new_box new_log new_ref pin run_state
            swap unpin""",
        _GENERATOR: """iota_2x32_shape philox2x32 philox4x32 random_bits random_fold_in random_split
            raw_bits rng_bit_generator rng_uniform threefry4x32""",
        _REJECTION: "random_gamma random_poisson",
        _MATRIX: """cholesky_update eig eigh eigh_jacobi geqp3 geqrf hessenberg householder_product
            lu_pivots_to_permutation ormqr qr schur spsolve svd symmetric_product tridiagonal
            tridiagonal_solve""",
        _SPARSE: """bcoo_extract bcoo_fromdense bcoo_sort_indices bcoo_spdot_general
            bcoo_sum_duplicates bcoo_transpose bcsr_extract bcsr_fromdense bcsr_todense
            coo_fromdense coo_matmat coo_matvec coo_spmm coo_spmv coo_todense csr_fromdense
            csr_matmat csr_matvec csr_spmm csr_spmv csr_todense todense""",
        _RAW: """broadcast_to call_hi_primitive call_hi_primitive_linearized custom_jvp_call_jaxpr
            custom_lin custom_transpose_call dce_sink dim_as_value dimension_size
            dynamic_update_slice_async_done dynamic_update_slice_async_start empty2 from_edtype
            layout_constraint platform_index relayout select_and_scatter shape_assertion stage tie
            to_edtype unreachable with_memory_space_constraint xla_metadata_value zeros_like""",
    }.items()
    for name in names.split()
}
UNKNOWN_LIMIT = "it cannot run in smaller tiles", "apply it to parts with jax.lax.map"
