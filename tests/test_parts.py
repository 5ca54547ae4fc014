"""Small reads and updates of large arrays move only the part, and are all or none."""

import dataclasses
import errno
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import accelbuf as ab
from accelbuf.execution import scatter
from accelbuf.hardware import T4
from accelbuf.memory.tiers import journal
from accelbuf.memory.tiers.spill import Extent
from accelbuf.planning.passes.emitting import emitted
from accelbuf.planning.passes.parts import in_parts
from accelbuf.planning.rules.costs import Costs
from cutting import graph_for
from support import KiB, MiB, assert_close, assert_same_bits, live_peak, ram_within, random

ROWS = 2**14
TABLE = random(ROWS, 16)  # 1 MiB
IDS = np.int32([5, -1, 5, ROWS + 7, -ROWS - 3, 0, ROWS - 1, 5, 9000])
NEW = random(len(IDS), 16, seed=1)


def check(pool, function, state, *args, most, tier="host", tolerance=1e-5):
    """Two calls against `jax.jit`. The second moves `most` bytes at most."""
    buffers, rest = pool.put((state, args), residency=tier)
    for _ in range(2):
        pool.reset_stats()
        aux = ab.inplace(function)(buffers, *rest)
        stats, (state, wanted) = pool.stats(), jax.jit(function)(state, *args)
        assert_close((buffers, aux), (state, wanted), tolerance)
    assert stats.bytes_to_device + stats.bytes_from_device <= most
    return buffers


def _by_example(table, at, new):
    update = jax.vmap(lambda rows, at, row: lax.dynamic_update_slice(rows, row[None], (at, 0)))
    return update(table, at[:4], new[:4])


def _overlapping(table, at, new):
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0,))
    return lax.scatter_add(
        table, at[:3, None] + np.arange(3)[:, None], new.reshape(3, 3, 16), numbers
    )


UPDATES = {
    "set": lambda t, at, new: t.at[at].set(new),
    "add": lambda t, at, new: t.at[at].add(new),
    "subtract": lambda t, at, new: t.at[at].subtract(new),
    "multiply": lambda t, at, new: t.at[at].multiply(new),
    "min": lambda t, at, new: t.at[at].min(new),
    "max": lambda t, at, new: t.at[at].max(new.at[0, 0].set(jnp.nan)),
    "clipped": lambda t, at, new: t.at[at].add(new, mode="clip"),
    "elements": lambda t, at, new: t.at[at, at % 19].add(new[:, 0]),
    "columns": lambda t, at, new: t.at[at, 3:9].set(new[:, :6]),
    "a grid of rows": lambda t, at, new: t.at[at.reshape(3, 3)].add(new.reshape(3, 3, 16)),
    "past the end": lambda t, at, new: lax.dynamic_update_slice(t, new[:, :5], (at[3], at[1])),
    "overlapping windows": _overlapping,
    "a constant place": lambda t, at, new: t.at[-9:].set(new),
    "twice": lambda t, at, new: t.at[at].set(new).at[at[::-1]].multiply(new),
}  # fmt: skip


@pytest.mark.parametrize("name", UPDATES)
def test_updates_behave_as_under_jit(make_pool, name):
    def step(table, at, new):
        old, table = table[:3], UPDATES[name](table, at, new)
        return table, (old, table[at], table[:3])

    tier = ("host", "disk")[len(name) % 2]
    check(make_pool("256KiB"), step, TABLE, IDS, NEW, most=16 * KiB, tier=tier)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "uint32", "bool", "complex64"])
def test_other_types(make_pool, dtype):
    def step(table, at, new):
        return table.at[at].set(new), None

    table, new = (abs(x * 3).astype(dtype) for x in (np.tile(TABLE, 4), np.tile(NEW, 4)))
    check(make_pool("256KiB", hardware="T4"), step, table, IDS, new, most=16 * KiB)


def test_each_example_writes_at_its_own_position(make_pool):
    def step(cache, at, new):
        return _by_example(cache, at, new), None

    check(make_pool("256KiB"), step, TABLE.reshape(4, -1, 16), IDS, NEW, most=4 * KiB)


def test_the_host_holds_no_second_copy_unless_the_old_values_are_wanted(make_pool):
    pool, large = make_pool("1MiB", hardware="T4"), np.tile(TABLE, (16, 1))
    table, wanted = pool.put(large, residency="host"), jnp.asarray(large).at[IDS].add(NEW)
    copy = ab.jit(UPDATES["add"])(table, IDS, NEW)
    assert_same_bits(table, large)
    assert_close(copy, wanted, 1e-6)
    assert pool.stats().bytes_from_device < 4 * KiB
    copy.free()
    step = ab.inplace(lambda table: (UPDATES["add"](table, IDS, NEW), None))
    step(table)
    pool.reset_stats()
    with ram_within(2 * MiB):
        step(table)
    assert pool.stats().peak_host_bytes < 1.1 * large.nbytes
    old = ab.inplace(lambda table: (table.at[0].set(7.0), table))(table)
    assert_close(old, wanted.at[IDS].add(NEW), 1e-6)
    assert (table.to_host()[0] == 7).all()


def test_a_users_file_is_never_written(make_pool, tmp_path):
    np.save(path := tmp_path / "table.npy", TABLE)
    table = ab.load(path, make_pool("256KiB", hardware="T4"))
    for _ in range(2):
        ab.inplace(lambda t: (t.at[IDS].add(NEW), None))(table)
    assert_close(table, jnp.asarray(TABLE).at[IDS].add(2 * NEW), 1e-6)
    assert_same_bits(np.load(path), TABLE)


def _ring(ring, fresh, picks):
    def turn(carry, each):
        ring = lax.dynamic_update_slice_in_dim(carry[0], each[0], carry[1], 0)
        ring = lax.cond(each[1][0] % 2 == 0, lambda r: r.at[3].add(1.0), lambda r: r, ring)
        return (ring, carry[1] + 8), ring[each[1]].mean(0)

    (ring, _), means = lax.scan(turn, (ring, 0), (fresh, picks))
    return ring, means


RING = random(6, 8, 16, seed=2), np.arange(24, dtype=np.int32).reshape(6, 4) // 3


def test_a_ring_in_a_scan_with_a_branch(make_pool, tier):
    check(
        make_pool("256KiB"), _ring, TABLE, *RING, most=32 * KiB, tier=tier.replace("device", "host")
    )


def _token(cache, weights, x, position):
    def layer(x, each):
        w, keys = each
        keys = keys.at[:, position].set(x @ w)
        return x + jnp.einsum(
            "bt,btd->bd", jnp.tanh(jnp.einsum("bd,btd->bt", x, keys)), keys
        ) / 99, keys

    x, cache = lax.scan(layer, x, (weights, cache))
    return cache, x


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_cache_is_read_once_for_each_token_and_never_written_whole(make_pool, tokens):
    def generate(cache, weights, x, start):
        def turn(state):
            return *_token(state[0], weights, *state[1:]), state[2] + 1

        if tokens == 1:
            return _token(cache, weights, x, start)
        return lax.while_loop(lambda s: s[2] < start + tokens, turn, (cache, x, start))[:2]

    pool, cache = make_pool("512KiB", hardware="T4"), TABLE.reshape(8, 2, -1, 16)
    args = random(8, 16, 16) / 4, random(2, 16), np.int32(500)
    check(pool, generate, cache, *args, most=1.1 * tokens * cache.nbytes, tolerance=1e-3)
    assert pool.stats().bytes_from_device < 16 * KiB


LOOKUPS = {
    "indexed": lambda t, at: t[at],
    "filled": lambda t, at: jnp.take(t, at, 0),
    "clipped": lambda t, at: jnp.take(t, at, 0, mode="clip"),
    "wrapped": lambda t, at: jnp.take(t, at, 0, mode="wrap"),
    "wrapped too far": lambda t, at: jnp.take(t, lax.select(at < 0, at + 9, at), 0, mode="clip"),
    "narrow": lambda t, at: jnp.take(t, at.astype(np.int8), 0, mode="clip"),
    "unsigned": lambda t, at: t[at.astype(np.uint32)],
    "reshaped": lambda t, at: t[at[:6].reshape(2, 3)],
    "one": lambda t, at: jnp.take(t, at[1], 0),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_take_any_indices_from_anywhere(make_pool, name):
    function, pool = LOOKUPS[name], make_pool("256KiB")
    table, wanted = pool.put(TABLE, residency="host"), jax.jit(function)(TABLE, IDS)
    views = (pool.put(IDS[::-1], residency=tier)[::-1] for tier in ("device", "host", "disk"))
    for at in (IDS, jnp.asarray(IDS), *views):
        assert_same_bits(ab.jit(function)(table, at), wanted)
    graph = in_parts(graph_for(function, TABLE, IDS), Costs(T4, pool.budget))
    assert any(op.name == "take" for op in graph.ops)
    assert_same_bits(jax.jit(emitted(graph, 1))(TABLE, IDS)[0], wanted)  # as under `ab.bounded`


@pytest.mark.residency
def test_indices_on_the_host_need_no_trip_to_the_device(make_pool):
    pool = make_pool("256KiB")
    found = ab.jit(lambda t, at: 2 * t[at])(pool.put(TABLE, residency="host"), IDS)
    assert pool.stats().bytes_from_device == 0
    assert_same_bits(found, 2 * jnp.asarray(TABLE)[IDS])


def _lookup_loss(table, at):
    return (table[at].sum(1) ** 2).sum() + table[at[:4] + 1].var()


@pytest.mark.parametrize(
    "rate", [0.01, optax.linear_schedule(0.1, 0.01, 5)], ids=["fixed", "schedule"]
)
def test_plain_descent_touches_only_its_rows(make_pool, rate):
    sgd = optax.sgd(rate)

    def step(state, at):
        updates, moments = sgd.update(jax.grad(_lookup_loss)(state[0], at), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    check(make_pool("256KiB"), step, (TABLE, sgd.init(TABLE)), IDS[:3].repeat(3), most=16 * KiB)


@pytest.mark.parametrize("place", ["host", "disk", "T4", "resident", "in a loop"])
def test_a_rate_that_is_not_finite_reaches_every_row(make_pool, place):
    def step(table, other, at, rate, count):
        def descend(table):
            gradient = jax.grad(_lookup_loss)
            return table - (rate * gradient(table, at) + gradient(table, at[:4] + 9) / count)

        if place == "in a loop":
            return lax.fori_loop(0, 2, lambda _, table: descend(table), table), None
        return descend(table), other.sum()

    budget = "3MiB" if place == "resident" else "256KiB"
    pool = make_pool(budget, **({"hardware": "T4"} if place == "T4" else {}))
    tier = {"disk": "disk", "resident": "device"}.get(place, "host")
    other = random(*((4 * ROWS, 16) if place == "resident" else (4,)))
    for rate, count in np.float32([(0.01, 100), (np.inf, 100), (np.nan, 100), (0.01, 0)]):
        table, args = pool.put(TABLE, residency=tier), (other, IDS[:3].repeat(3), rate, count)
        pool.reset_stats()
        ab.inplace(step)(table, *args)
        assert place == "resident" or pool.stats().bytes_from_device < 16 * KiB
        np.testing.assert_allclose(table.to_host(), jax.jit(step)(TABLE, *args)[0], 1e-4, 1e-5)
        table.free()


def test_the_plan_names_the_line_that_changes_every_row():
    def step(state, at):
        table, momentum = state
        momentum = 0.9 * momentum + jax.grad(_lookup_loss)(table, at) ** 2
        return (table - momentum, momentum), None

    text = str(ab.plan(ab.inplace(step), (TABLE, TABLE), IDS, budget="256KiB"))
    assert f"every row at test_parts.py:{step.__code__.co_firstlineno + 2}" in text


def _routed(x, routers, experts):
    def layer(x, each):
        gates, chosen = lax.top_k(x @ each[0], 2)
        return x + jnp.tanh(
            jnp.einsum("d,kde,k->e", x, each[1][chosen], jax.nn.softmax(gates))
        ), None

    return lax.scan(layer, x, (routers, experts))[0]


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_only_routed_experts_move(make_pool, in_a_loop):
    def step(x, *layers):
        turn = lambda s: (s[0] + 1, _routed(s[1], *layers))  # noqa: E731
        return (
            lax.while_loop(lambda s: s[0] < 1, turn, (0, x))[1]
            if in_a_loop
            else _routed(x, *layers)
        ), None

    experts = random(6, 16, 64, 64) / 8
    pool = make_pool("1MiB", hardware="T4")
    check(
        pool, step, random(64), random(6, 64, 16), experts, most=experts.nbytes / 6, tolerance=1e-3
    )


@pytest.mark.residency
@pytest.mark.parametrize("hardware", ["cpu", "T4"])
@pytest.mark.parametrize(("shape", "count"), [((4, 64, 32, 32), 2), ((1, 2**14, 16), 100)])
def test_rows_that_are_used_often_stay_resident(make_pool, monkeypatch, hardware, shape, count):
    @ab.jit
    def look_up(tables, at):
        return lax.map(lambda table: table[at], tables)

    pool, values, rng = (
        make_pool("512KiB", hardware=hardware),
        random(*shape),
        np.random.default_rng(0),
    )
    with live_peak(monkeypatch) as live:
        tables, often = pool.put(values, residency="host"), rng.integers(0, shape[1], 2 * count)
        for call in range(40):
            at = rng.choice(often, count) if call % 3 else rng.integers(0, shape[1], count)
            if call == 10:
                tables[:, often[0]] = values[:, often[0]] = np.float32(call)
            elif call == 15:  # this needs the room
                assert ab.jit(jnp.sum)(pool.put(np.ones(120_000, np.float32))) == 120_000
            pool.reset_stats()
            assert_same_bits(look_up(tables, at), values[:, at])
            moved = pool.stats().bytes_to_device
            assert call < 34 or not call % 3 or moved < values[:, at].nbytes / 3
    assert max(live) <= pool.budget
    tables.free()
    assert pool.stats().device_bytes == pool.stats().idle_bytes


@pytest.mark.parametrize("rows", [2**14, 2**14 + 1003])
@pytest.mark.slow
def test_a_tall_qr_takes_two_passes(make_pool, rows):
    pool, a = make_pool("512KiB", hardware="T4"), random(rows, 16)
    found = ab.jit(jnp.linalg.qr)(pool.put(a, residency="host"))
    assert pool.stats().bytes_to_device + pool.stats().bytes_from_device < 4.5 * a.nbytes
    assert_close(tuple(found), tuple(jnp.linalg.qr(a)), 1e-3)


@pytest.mark.parametrize(
    ("sizes", "rows"),
    [([3, 13] * 16, 256), ([0] * 9 + [200] + [0] * 20 + [7, 30], 256), ([0] * 31 + [3000], 4096)],
)
@pytest.mark.slow
@pytest.mark.every_jax
@pytest.mark.residency
def test_ragged_products_and_their_gradients(make_pool, sizes, rows):
    def loss(x, w, sizes):
        return jnp.tanh(lax.ragged_dot(x, w, sizes)).var()

    def forward(x, w, sizes):
        return lax.ragged_dot(x, w, sizes), None

    pool, args = make_pool("384KiB"), (random(rows, 64), random(32, 64, 64) / 8, np.int32(sizes))
    most = 16 * KiB * np.count_nonzero(sizes) + 6 * args[0].nbytes
    check(pool, forward, *args, most=most, tolerance=1e-4)
    gradient = jax.grad(loss, (0, 1))
    assert_close(ab.jit(gradient, pool=pool)(*args), jax.jit(gradient)(*args), 1e-3)


def _heat(u, *_):
    return u.at[1:-1, 1:-1].set((u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4)


def _periodic(u, *_):
    return u + 0.1 * sum(jnp.roll(u, s, a) - u for s in (1, -1) for a in (0, 1))


def _waves(state, field, t):
    u, v = state
    v = (
        v
        + 0.1 * field * (jnp.diff(jnp.pad(u, ((1, 1), (0, 0)), "edge"), 2, 0))
        + jnp.sin(t) * field / 50
    )
    return (u + 0.1 * v).at[0].set(t).at[-1].set(u[-2]), v


def _blurred(u, field, t):
    smooth = lax.conv(u[None, None], jnp.ones((1, 1, 3, 3)) / 9, (1, 1), "SAME")[0, 0]
    return jnp.where(jnp.arange(len(u))[:, None] % 7 == 0, u, smooth)


def _upwind(u, field, t):
    return jnp.concatenate([u[-2:], u[2:] - 0.2 * field[2:] * (u[2:] - u[:-2])])


GRID = random(4096, 32)  # 512 KiB


def _simulation(turn):
    def run(state, field):
        return lax.scan(lambda s, t: (turn(s, field, t), None), state, jnp.arange(21.0) / 9)[
            0
        ], None

    return run


@pytest.mark.parametrize("turn", [_heat, _periodic, _waves, _blurred, _upwind])
def test_many_iterations_of_a_stencil_run_on_each_tile(make_pool, turn):
    state = (GRID, GRID[::-1] / 2) if turn is _waves else GRID
    pool = make_pool(
        "512KiB", hardware=dataclasses.replace(T4, call_seconds=1e-7, transfer_seconds=1e-7)
    )
    # An iteration at a time it would be 42 times.
    most = 8 * GRID.nbytes * (2 if turn is _waves else 1)
    check(pool, _simulation(turn), state, abs(GRID) / 4, most=most, tolerance=1e-4)


@pytest.mark.parametrize(
    "turn",
    [
        lambda u, *_: _periodic(u) - u[0] / 9,
        lambda u, *_: _periodic(u).at[2000].add(1.0),
        lambda u, *_: _periodic(u) - u.mean(0),
        lambda u, *_: _periodic(u)[::-1],
        lambda u, *_: jnp.roll(_periodic(u), 1500, 0),
    ],
)
@pytest.mark.slow
def test_what_only_looks_like_a_stencil_is_right_too(make_pool, turn):
    check(make_pool("512KiB"), _simulation(turn), GRID, GRID, most=np.inf, tolerance=1e-4)


def _two_tables(state, at, new):
    first, second = state[0].at[at].add(new), state[1].at[at].set(new)
    return (first.at[at[:2]].multiply(second[at[:2]]), _ring(second, *RING)[0]), first[at].sum()


@pytest.mark.parametrize("fault", ["interrupt", "error", "full disk"])
@pytest.mark.parametrize("where", ["host", "disk"])
def test_the_state_is_wholly_old_or_wholly_new(make_pool, monkeypatch, fault, where):
    pool, old = make_pool("256KiB", hardware="T4"), (TABLE, -TABLE)
    new, step = jax.jit(_two_tables)(old, IDS, NEW)[0], ab.inplace(_two_tables)
    owner, name = (
        (Extent, "write_run") if (fault, where) == ("full disk", "disk") else (scatter, "patch")
    )
    real, failures = getattr(owner, name), 0
    for point in range(0, 60, 1 if owner is scatter else 3):
        state, calls = pool.put(old, residency=where), iter(range(10**6))

        def failing(*args, point=point, calls=calls, **kwargs):
            count = next(calls)
            if owner is Extent and count >= point:  # and it stays full
                raise ab.StorageError(errno.ENOSPC, "No space left on device")
            real(*args, **kwargs)
            if count == point and fault == "interrupt":
                os.kill(os.getpid(), signal.SIGINT)
            elif count == point:
                raise ab.StorageError("broken") if fault == "full disk" else ZeroDivisionError

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, failing)
            try:
                step(state, IDS, NEW)
                break
            except (KeyboardInterrupt, ZeroDivisionError, ab.StorageError):
                failures += 1
        is_new = fault == "interrupt" and not np.array_equal(state[0].to_host(), TABLE)
        assert_close(state, new, 1e-5) if is_new else assert_same_bits(state, old)
        ab.free(state)
    assert failures >= 5


@pytest.mark.parametrize("room", [64 * KiB, 0], ids=["parts", "whole"])
def test_a_long_history_of_changes_is_undone_from_the_spill_file(make_pool, monkeypatch, room):
    def step(table, rows):
        def turn(at, table):
            return lax.dynamic_update_slice_in_dim(table, rows + at, at * 1000 % 5000, 0)

        return lax.fori_loop(0, 40, turn, table), None

    pool, real, calls = make_pool("512KiB"), scatter.patch, iter(range(999))

    def failing(*args, **kwargs):
        real(*args, **kwargs)
        if next(calls) == 30:
            spilled = pool.stats().disk_bytes
            assert (0 < spilled < TABLE.nbytes // 2) if room else spilled == TABLE.nbytes
            raise ZeroDivisionError

    table = pool.put(TABLE, residency="host")
    monkeypatch.setattr(scatter, "patch", failing)
    monkeypatch.setattr(journal, "_LEAST_ROOM", room)
    monkeypatch.setattr(journal, "_HOST_SHARE", 2**60)
    with pytest.raises(ZeroDivisionError):
        ab.inplace(step)(table, TABLE[:128])
    assert_same_bits(table, TABLE)
    assert pool.stats().disk_bytes == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs posix_fallocate")
@pytest.mark.parametrize("where", ["host", "disk"])
@pytest.mark.parametrize("free", [0.5, 1.5, 2], ids=["no parts", "no whole copy", "enough"])
def test_a_disk_too_full_for_the_old_values_loses_nothing(make_pool, monkeypatch, where, free):
    """Changes that add up to more than the table take at most twice its size on the disk."""

    def step(table, rows):
        def turn(at, table):
            return lax.dynamic_update_slice_in_dim(table, rows + at, at * 1000 % 15000, 0)

        return lax.fori_loop(0, 160, turn, table), None

    pool, real = make_pool("512KiB"), os.posix_fallocate
    table = pool.put(TABLE, residency=where)
    before = pool.stats().disk_bytes

    def filling(*args):
        if pool._memory.spill.used - before > free * TABLE.nbytes:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*args)

    monkeypatch.setattr(journal, "_LEAST_ROOM", 64 * KiB)
    monkeypatch.setattr(journal, "_HOST_SHARE", 2**60)
    monkeypatch.setattr(os, "posix_fallocate", filling)
    if free < 2:
        with pytest.raises(ab.StorageError, match=r"No space left.*Free some disk") as caught:
            ab.inplace(step)(table, TABLE[:128])
        assert caught.value.errno == errno.ENOSPC
        assert_same_bits(table, TABLE)
        assert pool.stats().disk_bytes == before
        monkeypatch.setattr(os, "posix_fallocate", real)
    ab.inplace(step)(table, TABLE[:128])
    assert_same_bits(table, jax.jit(step)(TABLE, TABLE[:128])[0])


def _descent(lookup):
    def step(table, ids):
        return table + 2e-4 * jax.grad(lambda t: lookup(t, ids).astype("f4").sum())(table), None

    return step


REPEATED = {
    "a gradient": _descent(lambda t, ids: t[ids]),
    "two lookups": _descent(lambda t, ids: t[ids] + t[ids[::-1] // 2]),
    "some columns": _descent(lambda t, ids: t[ids, 2:5] * t[ids, 3:6]),
    "elements": _descent(lambda t, ids: t[ids, ids % 3]),
    "added one by one": lambda t, ids: (t.at[ids].add(2e-4), None),
    "a sum that broadcasts": lambda t, ids: (t + jnp.zeros_like(t[:, :1]).at[ids].add(1), None),
}


@pytest.mark.residency
@pytest.mark.parametrize("name", REPEATED)
def test_repeated_rows_round_as_under_jit_wherever_the_table_lies(make_pool, name):
    table = np.ones((2**16, 32), "f2")
    ids = np.int32([0] * 900 + [5, -1, 2**16 + 3, 6] * 30)
    wanted, found = jax.jit(REPEATED[name])(table, ids)[0], []
    for budget, residency in ("6.4MiB", "host"), ("6.4MiB", "device"), ("2MiB", "host"):
        pool = make_pool(budget, hardware="T4")
        found.append(pool.put(table, residency=residency))
        ab.inplace(REPEATED[name])(found[-1], ids)
        np.testing.assert_allclose(found[-1].to_host(), wanted, 1e-3)
    is_dense = name in ("some columns", "a sum that broadcasts")
    assert is_dense or pool.stats().bytes_to_device < table.nbytes // 8
    assert_same_bits(*found[:2])
