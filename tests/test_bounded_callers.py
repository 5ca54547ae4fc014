"""`ab.bounded` inside other libraries' own `jit`, loops and derivatives."""

import jax
import jax.numpy as jnp
import optax
import pytest
from test_bounded import attention, temporaries
from test_frameworks import framework

import accelbuf as ab
from support import MiB, assert_close, random

pytestmark = pytest.mark.slow

POINTS = random(1024, 4) / 2  # a value for each pair takes 4 MiB
OWN = MiB // 2  # for the caller's own temporaries


def bounded(function):
    return ab.bounded(function, MiB)


def both(make, *args):
    """`make` takes a wrapper, and gives the caller's function."""
    ours, theirs = make(bounded), make(lambda function: function)
    assert temporaries(ours, *args) <= MiB + OWN < 4 * MiB <= temporaries(theirs, *args)
    assert_close(jax.jit(ours)(*args), jax.jit(theirs)(*args), 2e-3)


def test_a_training_step_under_nnx_jit():
    nnx = framework("flax.nnx")

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.inward, self.outward = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)

        def __call__(self, x):
            return self.outward(attention(x := self.inward(x), x))

    def train(wrap):
        loss = wrap(lambda model, x: ((model(x) - x[:, :1]) ** 2).mean())

        @nnx.jit
        def step(model, optimiser, x):
            value, gradients = nnx.value_and_grad(loss)(model, x)
            optimiser.update(model, gradients)
            return value

        model = Model(nnx.Rngs(0))
        state = model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param), POINTS
        analysis = step.lower(*state).compile().memory_analysis()
        return analysis.temp_size_in_bytes, [step(*state) for _ in range(3)], nnx.state(model)

    (ours, *found), (theirs, *wanted) = train(bounded), train(lambda function: function)
    assert ours <= MiB + OWN < theirs
    assert_close(found, wanted, 1e-3)


@pytest.mark.parametrize("adjoint", ["RecursiveCheckpointAdjoint", "BacksolveAdjoint"])
def test_a_diffrax_vector_field_and_its_adjoint(adjoint):
    diffrax = framework("diffrax")

    def field(t, x, strength):
        return strength * attention(x, x) - x

    def make(wrap):
        def spread(strength, x):
            term, how = diffrax.ODETerm(wrap(field)), getattr(diffrax, adjoint)()
            solved = diffrax.diffeqsolve(
                term, diffrax.Heun(), 0, 1, 0.25, x, strength, adjoint=how, max_steps=4
            )
            return solved.ys.var()

        return jax.value_and_grad(spread, (0, 1))

    both(make, jnp.float32(0.5), POINTS)


def test_a_numpyro_likelihood_under_nuts():
    numpyro = framework("numpyro")

    def likelihood(width, x):
        distances = (x**2).sum(1) + (x**2).sum(1)[:, None] - 2 * x @ x.T
        return (jax.nn.logsumexp(-distances / width, 1) - jnp.log(width)).mean()

    def make(wrap):
        def model(x):
            width = numpyro.sample("width", numpyro.distributions.LogNormal())
            numpyro.factor("fit", wrap(likelihood)(width, x))

        def sample(key, x):
            kernel = numpyro.infer.NUTS(
                model, step_size=0.3, adapt_step_size=False, max_tree_depth=2
            )
            chain = numpyro.infer.MCMC(kernel, num_warmup=0, num_samples=3, progress_bar=False)
            chain.run(key, x)
            return chain.get_samples()

        return sample

    both(make, jax.random.key(0), POINTS)
