"""Reports, tables, timelines, and what happens in a real IPython shell."""

import json
import re
import sys
import threading
import time
import weakref
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accelbuf as ab
from accelbuf.selftest.check import check
from support import random, run_python

HOSTILE = "<script>alert('&')</script>\x1b[2J\n$x$"


def test_a_report_names_arrays_and_counts_shared_memory_once(pool):
    class Model:
        __slots__ = ("table",)

        def __getattr__(self, name):
            pytest.fail("the search ran the user's code")

    params, model = {"dense": [jnp.ones((300, 1000)), jnp.ones(777)]}, Model()
    model.table = jnp.ones(55_555)
    alias = jax.device_put(params["dense"][0], jax.devices()[0])
    named, unnamed = pool.put(random(333, 3), name="embedding"), [pool.put(random(111))]
    with named.pinned(), unnamed[0].pinned():
        before, rows = pool.stats(), ab.report().rows
        assert pool.stats() == before
    found = {row.shape: (row.name, row.size_bytes, row.managed) for row in rows}
    assert found[777,] == ("params['dense'][1]", 3108, False) and found[55_555,][0] == "model.table"
    assert found[333, 3] == ("embedding", 3996, True) and found[111,][0] == "unnamed[0]"
    assert [row.shape for row in rows].count(alias.shape) == 1
    assert [row.size_bytes for row in rows] == sorted(
        (row.size_bytes for row in rows), reverse=True
    )


def test_looking_keeps_nothing_alive():
    array = jnp.ones(4321)
    reference, report = weakref.ref(array), ab.report()
    del array
    assert reference() is None and "4321" in str(report)


def test_looking_leaves_a_dict_of_locals_whole():
    array = jnp.ones(3)
    variables = locals()
    ab.report()
    assert variables["array"] is array


def test_reclaim_drops_the_last_traceback_only():
    def fail(mine):
        activations = jnp.ones(250_000)
        raise ValueError(activations.shape)

    kept = jnp.ones(1000)
    ab.reclaim()
    try:
        fail(kept)
    except ValueError as error:
        sys.last_value = error
    assert "the last traceback: activations in fail()" in [row.name for row in ab.report().rows]
    assert ab.reclaim() == 1_000_000 and kept.sum() == 1000


@pytest.mark.slow
def test_rescue_in_ipython_when_imported_after_the_trouble():
    script = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in [
            "import jax.numpy as jnp; mine = jnp.ones(1000)",
            "jnp.ones(500_000)",
            "mine",
            "'a plain result'",
            "def train():\\n    big = jnp.ones(250_000)\\n"
            "    raise RuntimeError('RESOURCE_EXHAUSTED')",
            "train()",
            "import accelbuf as ab; print('NAMES', [row.name for row in ab.report().rows[:3]])",
            "print('FREED', ab.reclaim(), float(mine.sum()), Out[4])",
            "%load_ext accelbuf",
            "%accelbuf",
            "train()",
            "7",
            "print('UNDERSCORE', _)",
        ]:
            shell.run_cell(cell, store_history=True)
    """
    printed = run_python(script)
    assert "NAMES ['Out[2]', 'the last traceback: big in train()', 'mine']" in printed
    assert "FREED 3000000 1000.0 a plain result" in printed and "UNDERSCORE 7" in printed
    assert printed.count("held by") == 2 and "ab.reclaim() frees the 976.6 KiB" in printed


def tags_and_text(markup):
    tags, text, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    parser.feed(markup)
    return tags, "".join(text)


def test_names_stay_text_and_tables_stay_short(pool):
    def function(x):
        return x + 1

    function.__name__ = HOSTILE
    buffer = pool.put(random(2000), name=HOSTILE)
    many = [pool.put(np.float32(at), residency="host") for at in range(2_000)]
    with buffer.pinned():
        shown = [pool, buffer, ab.report(), ab.plan(function, buffer, budget="1MiB")]
    for each in shown:
        tags, text = tags_and_text(each._repr_html_())
        assert "script" not in tags and "<script>alert('&')" in text and len(text) < 6000
        assert "\x1b" not in repr(each) and len(repr(each).splitlines()) < 50
    assert (
        f"{len(many) + 1:,} buffers" in repr(pool) and "live_buffers" in pool.stats()._repr_html_()
    )


@pytest.mark.residency
def test_the_timeline(make_pool, tmp_path):
    pool = make_pool("2MiB", host_budget="1MiB")
    buffers = [pool.put(random(2**18), name=f'"{at}"') for at in range(5)]
    ab.jit(jnp.sum)(buffers[0])
    timeline, stats = pool.timeline(), pool.stats()
    assert sum(e.nbytes for e in timeline.events if e.kind == "upload") == stats.bytes_to_device
    assert max(event.device_bytes for event in timeline.events) == stats.peak_device_bytes
    assert [line.get_label() for line in timeline.plot().axes[0].lines] == [
        "device",
        "host",
        "disk",
        "budget",
    ]
    assert timeline._repr_png_().startswith(b"\x89PNG")
    timeline.export(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event.get("cat") for event in trace} >= {"upload", "download", "spill", "run"}
    for _ in range(21_000):
        pool.put(np.float32(0), residency="host")
    assert len(pool.timeline().events) == 20_000


def test_the_timeline_shows_compute_but_not_the_pause_after_it(pool):
    def slow(x):
        return jax.pure_callback(lambda x: time.sleep(0.2) or x, x, x)

    x = pool.put(random(2**18))
    ab.jit(slow)(x).block_until_ready()
    pool.reset_stats()
    ab.jit(slow)(x).block_until_ready()
    y = ab.jit(jnp.negative)(x)
    before, timeline = time.perf_counter(), pool.timeline()
    first = next(event for event in timeline.events if event.kind == "compute")
    assert first.end - first.start > 0.1 and first.end < before
    assert timeline.plot().axes[1].get_yticklabels()[0].get_text() == "compute"
    y = ab.jit(jnp.negative)(y)
    pause = time.perf_counter()
    time.sleep(0.3)
    assert all(e.end < pause + 0.2 for e in pool.timeline().events if e.kind == "compute")


@pytest.mark.slow
def test_steps_and_transfers_are_named_in_the_profiler(make_pool, tmp_path):
    pool = make_pool("16KiB")
    with jax.profiler.trace(tmp_path / "profile"):
        ab.jit(lambda xs: [x + 1 for x in xs])([pool.put(random(1024)) for _ in range(6)])
    recorded = b"".join(path.read_bytes() for path in tmp_path.rglob("*.xplane.pb"))
    assert all(
        name in recorded for name in (b"accelbuf.step", b"accelbuf.upload", b"accelbuf.spill")
    )


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_to_people_and_stays_out_of_logs(
    pool, tmp_path, capsys, monkeypatch, is_terminal
):
    monkeypatch.setattr("accelbuf.render.progress._DELAY", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    ab.save(tmp_path / "file", pool.put([random(4), random(4)]))
    assert ("Saving file" in capsys.readouterr().err) == is_terminal


def test_a_wait_that_reports_no_progress_is_shown_too(capsys, monkeypatch):
    monkeypatch.setattr("accelbuf.render.progress._DELAY", 0.01)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    threads, shown, deadline = threading.active_count(), [], time.monotonic() + 60

    def slow_to_trace(x):
        while "Tracing slow_to_trace" not in "".join(shown) and time.monotonic() < deadline:
            shown.append(capsys.readouterr().err)
        return x

    ab.plan(slow_to_trace, random(4))
    assert "Tracing slow_to_trace" in "".join(shown) and threading.active_count() <= threads


@pytest.mark.parametrize("metadata", [None, "Name: jax\nVersion: 0.0.1\n"])
def test_the_self_test_ignores_broken_and_shadowed_packages(
    metadata, tmp_path, monkeypatch, capsys
):
    (folder := tmp_path / "jax-0.0.1.dist-info").mkdir()
    if metadata:
        (folder / "METADATA").write_text(metadata)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setattr(jax, "local_devices", list)
    assert check() and f"jax {jax.__version__}" in capsys.readouterr().out


@pytest.mark.slow
def test_the_self_test():
    printed = run_python("import runpy; runpy.run_module('accelbuf', run_name='__main__')", "check")
    assert (
        f"jax {jax.__version__}" in printed and "GiB/s" in printed and "donation: works" in printed
    )
    assert re.search(r"overlap: .* \d+% of the shorter was hidden", printed)
    record = eval(re.search(r"hardware=(.*)", printed)[1], {"ab": ab})
    assert ab.MemoryPool(hardware=record).hardware.name == "cpu"
