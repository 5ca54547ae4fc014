"""The main job: unchanged functions in a budget, against their resident time and against peers."""

import functools
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import accelbuf as ab
from accelbuf.memory.tiers.files import FileRegion
from benchmarks import peers
from benchmarks.harness import MiB, race
from examples import checkpoint, demo, gpt2, kmeans

BUDGET = 200 * MiB


def _tokens(batch, length):
    return np.random.default_rng(0).integers(0, 4000, (batch, length), np.int32)


def _setting(small):
    model = checkpoint.fetch(small)
    weights = peers.mapped(model.path)
    return model, weights, 4 * MiB if small else BUDGET


def inference(report, small):
    model, weights, budget = _setting(small)
    resident = jax.device_put(weights)
    excess = sum(w.nbytes for w in weights.values()) - budget
    source, target = np.ones(excess, np.uint8), np.ones(excess, np.uint8)
    contenders = {
        "resident `jax.jit`": functools.partial(jax.jit(gpt2.forward), resident),
        "accelbuf": None,
        "`device_put` loop": peers.hand_loop(weights),
        "`device_put` loop, embedding kept": peers.hand_loop(weights, keep_tables=True),
    }
    if peers.has_pinned_host():
        contenders["`pinned_host`"] = peers.pinned_host(weights)
    if peers.has_torch():
        contenders |= {
            "accelerate": peers.pytorch(weights, budget),
            "resident PyTorch": peers.pytorch(weights),
        }
    contenders["bare copy of data − budget"] = lambda ids: np.copyto(target, source)
    columns = {}
    for batch, length in ((1, 1), (1, 128), (4, 32 if small else 256)):
        with ab.MemoryPool(budget, host_budget=0) as pool:
            contenders["accelbuf"] = functools.partial(ab.jit(gpt2.forward), model.load(pool))
            ids = _tokens(batch, length)
            runs = {name: functools.partial(run, ids) for name, run in contenders.items()}
            times = columns[f"{batch}×{length}"] = race(runs, rounds=3 if small else 7)
            pool.reset_stats()
            runs["accelbuf"]()
            uploaded = pool.stats().bytes_to_device
        label, ours = f"GPT-2 in 200 MiB, {batch}×{length}", times["accelbuf"]
        if length == 1:
            report.ratio(
                f"{label}: speed-up over the `device_put` loop",
                times["`device_put` loop"],
                ours,
                least=3,
            )
        else:
            report.ratio(
                f"{label}, against resident",
                ours,
                times["resident `jax.jit`"],
                most=1.25 if batch == 1 else 1.1,
            )
        if batch == 1:
            hand = times["`device_put` loop, embedding kept"]
            report.ratio(
                f"{label}: speed-up over that loop with the embedding kept",
                hand,
                ours,
                least=1 if length == 1 else 1.1,
            )
        if "accelerate" in times:
            added, theirs = (
                (times[a].median - times[b].median) * 1e3
                for a, b in (("accelbuf", "resident `jax.jit`"), ("accelerate", "resident PyTorch"))
            )
            what, detail = (
                f"{label}: time added, less accelerate's",
                f"{added:.0f} ms − {theirs:.0f} ms",
            )
            report.target(what, added - theirs, most=0, unit=" ms", detail=detail)
        report.target(
            f"{label}: upload per call, against data − budget", uploaded / excess, most=1.25
        )
    report.table(
        ["tokens", *columns], [[name, *(c[name] for c in columns.values())] for name in contenders]
    )


def budgets(report, small):
    """Plots time against budget."""
    model, weights, budget = _setting(small)
    ids = _tokens(1, 128)
    sizes = [int(budget * share) for share in (0.24, 0.5, 1, 1.5, 2, 2.6)]
    pools = [ab.MemoryPool(size, host_budget=0) for size in sizes]
    runs = {
        "resident jax.jit": functools.partial(jax.jit(gpt2.forward), jax.device_put(weights), ids),
        "device_put loop": functools.partial(peers.hand_loop(weights), ids),
    }
    lines = list(runs)
    runs |= {
        pool.budget: functools.partial(ab.jit(gpt2.forward), model.load(pool), ids)
        for pool in pools
    }
    times = race(runs, rounds=3 if small else 7)
    figure = Figure(figsize=(6.5, 3.4), layout="constrained")
    axes = figure.subplots()
    median, low, high = np.array([times[size] for size in sizes]).T * 1e3
    axes.errorbar(
        np.array(sizes) / MiB, median, (median - low, high - median), marker="o", label="accelbuf"
    )
    for name, style in zip(lines, ("--", ":"), strict=True):
        axes.axhline(times[name].median * 1e3, color="grey", linestyle=style, label=name)
    top = 1.3e3 * max(each.high for each in times.values())  # with room for the legend
    axes.set(xlabel="budget, MiB", ylabel="ms per call", xlim=(0, None), ylim=(0, top))
    axes.set_title(f"GPT-2 (475 MiB), 1×128 tokens, on {jax.devices()[0].device_kind}")
    axes.legend(frameon=False)
    report.plot = figure


def tokens(report, small):
    """Decoding with a key-value cache, one call for each layer."""
    model, weights, budget = _setting(small)
    ids, layers = _tokens(1, 1), gpt2.layer_weights(weights)
    tables = {name: w for name, w in weights.items() if not name.startswith("h.")}
    caches = jax.tree.map(jnp.array, gpt2.empty_caches(weights, 1, 64))
    embed, block, head = (
        jax.jit(gpt2.embed),
        jax.jit(gpt2.block, donate_argnums=0),
        jax.jit(gpt2.head),
    )

    def by_hand():
        x = embed(jax.device_put(tables), ids, 0).block_until_ready()
        for at, layer in enumerate(layers):
            caches[at], x = jax.block_until_ready(block(caches[at], jax.device_put(layer), x, 0))
        return head(jax.device_put(tables), x[:, -1])

    with ab.MemoryPool(budget, host_budget=0) as pool:
        arguments = pool.put(gpt2.empty_caches(weights, 1, 64)), model.load(pool), ids, 0
        times = race({"hand": by_hand, "ab": lambda: demo.by_layer(*arguments)}, warm=3)
    report.ratio(
        "GPT-2 token, a call for each layer: speed-up over the `device_put` loop",
        *times.values(),
        least=2,
    )


def overlap(report, small):
    """Reads are slowed until a call's uploads take as long as its compute."""
    model, weights, budget = _setting(small)
    ids, read = _tokens(2, 128), FileRegion.read_run
    resident = functools.partial(jax.jit(gpt2.forward), jax.device_put(weights), ids)
    compute = race({"resident": resident}, rounds=3)["resident"].median
    with ab.MemoryPool(budget, host_budget=0) as pool:
        pooled = functools.partial(ab.jit(gpt2.forward), model.load(pool), ids)
        pooled(), pooled(), pool.reset_stats(), pooled()
        seconds_per_byte, spent = compute / pool.stats().bytes_to_device, []

        def slow_read(file, first, out):
            start = time.perf_counter()
            read(file, first, out)
            time.sleep(max(out.nbytes * seconds_per_byte - (time.perf_counter() - start), 0))
            spent[-1] += time.perf_counter() - start

        with mock.patch.object(FileRegion, "read_run", slow_read):
            times = race(
                {"resident": resident, "ab": lambda: spent.append(0) or pooled()}, rounds=7
            )
    longer = max(times["resident"].median, np.median(spent))
    detail = (
        f"{times['ab']}; compute {times['resident']}, transfers {np.median(spent) * 1e3:.0f} ms"
    )
    report.target(
        "GPT-2 with transfers as slow as compute, against the longer",
        times["ab"].median / longer,
        most=1.2,
        detail=detail,
    )


def training_step(small):
    """AdamW on four of GPT-2's layers: the step, its state, a batch, and a third of the state."""
    sizes = checkpoint.SMALL if small else {"layers": 4, "vocabulary": 1}
    layers = gpt2.layer_weights(dict(gpt2.seeded_weights(**sizes)))
    x = np.random.default_rng(0).standard_normal(
        (2 if small else 16, 128, len(layers[0]["ln_1.bias"])), np.float32
    )
    adam = optax.adamw(1e-4)

    def loss(layers, x):
        for layer in layers:
            _, x = gpt2.block(None, layer, x)
        return (x * x).mean()

    def step(state, x):
        value, gradients = jax.value_and_grad(loss)(state[0], x)
        updates, moments = adam.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    state = jax.tree.map(jnp.array, (layers, adam.init(layers)))
    return step, state, x, sum(w.nbytes for w in jax.tree.leaves(layers))


def training(report, small):
    step, state, x, budget = training_step(small)
    plain = jax.jit(step, donate_argnums=0)

    def resident():
        nonlocal state
        state, value = plain(state, x)
        return value

    with ab.MemoryPool(budget) as pool:
        pooled = functools.partial(ab.inplace(step), pool.put(state, residency="host"), x)
        times = race({"ab": pooled, "resident": resident}, rounds=5)
    report.ratio(
        "AdamW on 324 MiB of state in 108 MiB, against resident", *times.values(), most=1.3
    )


def clustering(report, small):
    with ab.MemoryPool("4MiB" if small else "128MiB", host_budget=0) as pool:
        points = kmeans.make_points(pool, 2**15 if small else 2**22)
        centres, array = points[: kmeans.CENTRES].to_host(), jnp.asarray(points.to_host())
        plain, pooled = jax.jit(kmeans.step), ab.jit(kmeans.step)
        times = race(
            {"ab": lambda: pooled(points, centres), "jax": lambda: plain(array, centres)},
            rounds=5,
            warm=1,
            tolerance=1e-2,
        )
        uploaded = pool.stats().bytes_to_device / 6 / points.size_bytes
    report.ratio(
        "K-means over 2 GiB on disk in 128 MiB, against resident", *times.values(), most=1.25
    )
    report.target("K-means: upload per iteration, against the data", uploaded, most=1.01)
