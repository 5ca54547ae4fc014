"""The recipes for other people's models, against each library's own result."""

import jax
import numpy as np
import pytest
from test_manual import MODELS, run_page

import accelbuf as ab
from support import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.model_zoo]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    pytest.importorskip("torchax")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("models"))
        patch.setenv("KERAS_HOME", str(folder))
        names = run_page(MODELS)
        yield type("Page", (), names)
        assert names["pool"].stats().peak_device_bytes <= names["pool"].budget
        names["pool"].close()


def test_the_torchax_step_is_pytorchs(page):
    torch = page.torch
    weights = {n: torch.tensor(x.to_host()) for n, x in (page.frozen | page.adapters).items()}
    trained = [weights[name].requires_grad_() for name in page.adapters]
    ids = torch.tensor(page.ids).long()
    loss = torch.func.functional_call(page.llama, weights, ids, {"labels": ids}).loss
    wanted = [w - g for w, g in zip(trained, torch.autograd.grad(loss, trained), strict=True)]
    assert_close(page.torch_step(page.adapters, page.frozen, page.ids), loss.detach().numpy())
    assert_close(list(page.adapters.values()), [w.detach().numpy() for w in wanted])
    assert page.frozen["lm_head.weight"].opaque_fact.format == "Q4_0"


def test_the_nnx_model_is_transformers_llama(page):
    own = page.transformers.AutoModelForCausalLM.from_pretrained(page.folder)
    wanted = own(page.torch.tensor(page.ids)).logits.detach().numpy()
    logits = ab.jit(lambda model, ids: model(ids))
    whole = ab.load(page.folder, page.pool, like=page.shapes, pick=page.pick)
    assert_close(logits(whole, page.ids), wanted)
    packed = ab.load(page.folder, page.pool, like=page.packed, pick=page.pick)
    assert np.corrcoef(logits(packed, page.ids).to_host().ravel(), wanted.ravel())[0, 1] > 0.97


def test_the_nnx_step_is_flaxs(page):
    plain = jax.tree.map(lambda x: jax.numpy.asarray(x.to_host()), (page.scanned, page.optimiser))
    theirs = page.nnx.jit(page.nnx_step.__wrapped__)
    wanted = [theirs(*plain, page.ids) for _ in range(2)]
    assert_close([page.nnx_step(page.scanned, page.optimiser, page.ids) for _ in range(2)], wanted)
