"""Everything that a user is shown runs: the manual, notebooks, examples and benchmarks."""

import importlib.util
import re

import nbformat
import pytest
from IPython.core.compilerop import CachingCompiler
from nbclient import NotebookClient
from test_frameworks import framework

import accelbuf as ab
from examples import llama_files
from support import PATIENCE, ROOT, run_python

pytestmark = pytest.mark.slow

MODELS = ROOT / "docs" / "models.md"  # run by test_model_zoo.py
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The first depends on the version of IPython.
NOTEBOOK_MARKS = {"out_of_memory": pytest.mark.every_jax, "your_model": pytest.mark.model_zoo}
FRAMEWORKS = ["flax.nnx", "orbax.checkpoint", "diffrax", "lineax", "numpyro", "keras"]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def run_page(page):
    """Runs its Python blocks in order, and returns the names that they define.

    A block whose framework does not import on this JAX is left out, and the test is then skipped.
    """
    namespace, skipped = {"__name__": __name__}, None
    pattern, text = r"^```python\n(.*?)^```", page.read_text(encoding="utf-8")
    for code in re.findall(pattern, text, re.DOTALL | re.MULTILINE):
        try:
            for name in FRAMEWORKS:
                if re.search(rf"import ({name}|{name.split('.')[-1]})\b", code):
                    framework(name)
        except pytest.skip.Exception as reason:
            skipped = reason
        else:
            exec(compile(code, page.name, "exec"), namespace)
    if skipped:
        raise skipped
    return namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_page_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)
    if page != MODELS:
        run_page(page).clear()


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    classes = (ab.MemoryPool, ab.TPUTensorBuffer, ab.CachedTensor, ab.Tape, ab.Plan)
    names = {*ab.__all__, *(name for kind in classes for name in dir(kind) if name[0] != "_")}
    assert [name for name in sorted(names) if not re.search(rf"\b{name}\b", text)] == []


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=NOTEBOOK_MARKS.get(path.stem, ()))
        for path in sorted(ROOT.glob("notebooks/*.ipynb"))
    ],
)
def test_notebooks_run_in_a_real_kernel(path, monkeypatch, tmp_path):
    if path.stem == "your_model" and not importlib.util.find_spec("torchax"):
        pytest.skip("needs torchax")
    monkeypatch.setenv("ACCELBUF_SMALL", str(llama_files.write_small(tmp_path)))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    notebook = nbformat.read(path, 4)
    NotebookClient(
        notebook,
        timeout=PATIENCE,
        startup_timeout=PATIENCE,
        resources={"metadata": {"path": path.parent}},
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("text/html" in output.get("data", ()) for output in outputs)
    if hasattr(CachingCompiler, "format_code_name"):  # IPython 7 cannot name a cell
        assert not re.search(r"\d{6}\.py:\d", str(outputs))
    assert ("Delete what you no longer need" in str(outputs)) == (path.stem == "out_of_memory")


def test_the_demo_gives_one_text_however_it_is_run(capsys):
    from examples import demo

    small = ["--small", "--tokens", "4", "--budget"]
    resident = demo.main([*small, "64MiB"])
    assert demo.main([*small, "1MiB"]) == demo.main([*small, "3MiB", "--by-layer"]) == resident
    assert demo.main([*small, "1MiB", "--hardware", "T4"]) == resident
    demo.main([*small, "1MiB", "--q8"])
    assert re.search(r"Q8_0 changes the logits by at most 0\.0", capsys.readouterr().out)


def test_the_examples_work_with_the_installed_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    from examples.checkpoint import Checkpoint

    tokenizer = Tokenizer(models.WordLevel({"more": 0, "memory": 1}, "more"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    model = Checkpoint(None, tokenizer)
    assert (model.encode("more memory"), model.decode([1, 0])) == ([0, 1], "memory more")


def test_the_demo_says_when_there_is_no_network(tmp_path):
    script = """
        from examples import checkpoint, demo, gpt2
        gpt2.shapes.__defaults__ = tuple(checkpoint.SMALL.values())
        demo.main(["--tokens", "3"])
    """
    printed = run_python(script, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)})
    assert "no network" in printed and "tokens per second" in printed


def test_k_means_converges():
    from examples import kmeans

    errors = kmeans.main(["--points", "30011", "--budget", "1MiB", "--iterations", "3"])
    assert errors[2] <= errors[1] < errors[0]


def test_the_benchmarks_run(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    run_python("from benchmarks.__main__ import main; main()", "--small", "--out", tmp_path)
    assert "bare pinned copy" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert (tmp_path / "budget.png").stat().st_size


def test_the_benchmarks_of_files_and_fine_tuning_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    script = "from benchmarks.{} import main; main()"
    files = run_python(script.format("files"), "--small", "--rounds", 1, "--formats", "zarr")
    assert "time against Dask" in files
    assert "resumed losses differ by | 0 |" in run_python(script.format("finetune"), "--small")
    assert "planned upload" in run_python(
        script.format("machine"), "--small", "slow_disk", "real_step"
    )


def test_the_gpu_report_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    options = "--backend=cpu", "--only-jobs", "--patience=20", "--out", tmp_path
    script = "from benchmarks.gpu_report import main; assert main()"
    run_python(script, *options, "--jobs", "token", "scale")
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    differences = re.findall(r"difference from `jax.jit` \| (.*?)%", report)
    assert len(differences) == 2 and max(map(float, differences)) < 2
    assert report.count("speed-up, by hand") == 2


def test_the_wheel_works_outside_the_checkout(tmp_path):
    script = """
        import subprocess, sys, zipfile, os, glob
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", sys.argv[2]]
        subprocess.run(build, cwd=sys.argv[1], check=True, capture_output=True)
        os.chdir(sys.argv[2])
        zipfile.ZipFile(glob.glob("*.whl")[0]).extractall("site")
        sys.path[:1] = [os.path.abspath("site")]
        import accelbuf as ab
        extras = {"matplotlib", "gguf", "IPython", "flax", "equinox", "torch", "safetensors"}
        extras |= {"orbax", "h5py", "zarr"}
        assert not extras & set(sys.modules) and os.path.exists("site/accelbuf/py.typed")
        print(ab.__file__, ab.jit(abs)(ab.MemoryPool().full((), -3)).item())
    """
    location, value = run_python(script, ROOT, tmp_path).split()
    assert location.startswith(str(tmp_path)) and value == "3"
