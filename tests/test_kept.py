"""What the search chose is kept, and that changes the wait but never the plan."""

import json

import jax
import pytest

import accelbuf as ab
from accelbuf.cache import Cache
from accelbuf.planning import kept, search
from cutting import layers, mlp
from support import ROOT, random, run_python


def loss(weights, x):
    return mlp(weights, x).var()


ARGS = layers(3), random(1024, 64)


@pytest.fixture
def searches(monkeypatch):
    """Starts with nothing kept in this process, and lists each search from then on."""
    found, real = [], search._best
    monkeypatch.setattr(kept, "_recent", Cache(64))
    monkeypatch.setattr(search, "_best", lambda judge: found.append(judge) or real(judge))
    return found


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(kept.caching, "local_folder", lambda: tmp_path)
    return tmp_path / "accelbuf"


def planned(args=ARGS, budget="512KiB", hardware="T4"):
    plan = ab.plan(jax.grad(loss), *args, budget=budget, hardware=hardware)
    return [repr(step) for step in plan.steps], plan.seconds


@pytest.mark.parametrize("pooled", [(0, 1), (0,), (1,)], ids=["all", "weights", "batch"])
def test_a_call_takes_the_choice_of_its_plan(make_pool, searches, pooled):
    pool, gradient = make_pool("512KiB", hardware="T4"), jax.grad(loss)
    buffers = [pool.put(x, residency="host") if at in pooled else x for at, x in enumerate(ARGS)]
    plan = ab.plan(gradient, *buffers)
    ab.jit(gradient)(*buffers)
    assert len(searches) == 1 and len(plan.steps) > 1


def test_whatever_decides_a_plan_is_in_its_key(searches):
    first = planned()
    planned(budget="500KiB"), planned(hardware="L4"), planned((ARGS[0], ARGS[1][:1000]))
    with jax.default_matmul_precision("bfloat16"):
        planned()
    assert planned() == first and len(searches) == 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:20],
        lambda text: "[]",
        lambda text: "\0\xff",
        lambda text: text.replace('"wary": false', '"wary": true'),
    ],
    ids=["cut short", "another shape", "no text", "another value"],
)
def test_a_damaged_plan_is_ignored_and_replaced(searches, folder, monkeypatch, damage):
    first = planned()
    (file,) = folder.iterdir()
    whole = file.read_text()
    file.write_text(damage(whole), "latin-1")
    for _ in range(2):
        monkeypatch.setattr(kept, "_recent", Cache(64))
        assert planned() == first
    assert len(searches) == 2 and json.loads(file.read_text()) == json.loads(whole)


def test_a_kept_plan_that_does_not_fit_is_replaced(searches):
    first = planned()
    (name,) = kept._recent._entries
    kept._recent.put(name, stale := kept.read(name)._replace(budget=1))
    assert planned() == planned() == first
    assert len(searches) == 2 and kept.read(name) != stale


def test_a_folder_that_cannot_be_written_does_no_harm(searches, folder):
    folder.write_text("a file is in the way")
    assert planned() == planned() and len(searches) == 1


@pytest.mark.slow
@pytest.mark.every_jax
def test_a_new_process_searches_nothing_and_gets_the_same_plans(tmp_path):
    script = """
        import sys, jax
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        sys.path.append(sys.argv[2])
        from test_kept import ARGS, ab, loss, planned, search
        real = search._best
        search._best = lambda judge: print("searching") or real(judge)
        print(planned())
        print(jax.jit(ab.bounded(jax.grad(loss), "512KiB")).lower(*ARGS).as_text())
    """
    first, second = (
        run_python(script, tmp_path, ROOT / "tests", env={"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first.count("searching\n") == 2 and first.replace("searching\n", "") == second


def test_a_signature_that_is_in_use_is_not_evicted(pool):
    traced = []
    function = ab.jit(lambda x, n: traced.append(n) or x, static_argnums=1, pool=pool)
    for n in range(1, 70):
        function(1.0, 0), function(1.0, n)
    assert traced.count(0) == 1
