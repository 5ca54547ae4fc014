"""Fine-tunes a Llama-family model on a text file, with LoRA or in full, inside a memory budget."""

import argparse
import functools
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import accelbuf as ab
from examples import generate, llama, llama_files


def optimiser(rate):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))


def new_state(trained):
    """Those weights, their optimiser's state, and the scale of the loss."""
    return trained, (optimiser(0.0).init(trained), jnp.float32(2**12))


def train_step(state, frozen, ids, *, config, rate, dtype):
    """One update of the trained weights. The `frozen` ones are only read."""
    trained, (moments, scale) = state
    factor = scale if dtype == "float16" else 1  # small gradients would vanish in float16

    def scaled_loss(own):
        loss = llama.loss(config, frozen | own, ids, dtype)
        return loss * factor, loss

    gradients, loss = jax.grad(scaled_loss, has_aux=True)(trained)
    gradients = jax.tree.map(lambda g: g / factor, gradients) if dtype == "float16" else gradients
    updates, new_moments = optimiser(rate).update(gradients, moments, trained)
    new = optax.apply_updates(trained, updates), new_moments
    if dtype == "float16":  # a step that overflows is skipped; otherwise the scale creeps up
        is_finite = jnp.isfinite(optax.global_norm(gradients))
        new = jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), new, (trained, moments))
        scale = scale * jnp.where(is_finite, 2 ** (1 / 200), 0.5)
    return (new[0], (new[1], scale)), loss


def new_lora_state(config, key):
    return new_state(llama.new_adapters(config, key))


def quickest_dtype(hardware):
    """A T4 has no fast bfloat16, and a CPU has no fast 16-bit type at all."""
    if not hardware.accelerator:
        return "float32"
    return "float16" if hardware.rate("float16") > hardware.rate("bfloat16") else "bfloat16"


def plan_lora(config, tokens, *, bits=16, dtype="float16", **options):
    """The plan of a LoRA step. It needs no weights, only their shapes."""
    state = jax.eval_shape(functools.partial(new_lora_state, config), jax.random.key(0))
    step = ab.inplace(functools.partial(train_step, config=config, rate=1e-3, dtype=dtype))
    frozen, ids = llama.shapes(config, dtype), jax.ShapeDtypeStruct((1, tokens + 1), np.int32)
    frozen = llama_files.in_four_bits(frozen, None) if bits == 4 else frozen
    return ab.plan(step, state, frozen, ids, **options)


def start(path, pool, *, full, bits=16, dtype="bfloat16"):
    """The model's config, a new training state, and the frozen weights."""
    # Small updates would vanish in 16 bits, so weights that are trained are kept in float32.
    stored = "float32" if full else "float16" if dtype == "float16" else "bfloat16"
    config, weights = llama_files.load(path, pool, stored)
    if not full:
        weights = llama_files.in_four_bits(weights, pool) if bits == 4 else weights
        new = ab.jit(functools.partial(new_lora_state, config), pool=pool)
        return config, new(jax.random.key(0)), weights
    if bits == 4 or any(weight.opaque_fact for weight in weights.values()):
        raise SystemExit(f"{path} is quantised, so it can only be trained with LoRA.")
    return config, (weights, ab.jit(lambda w: new_state(w)[1])(weights)), {}


def batch(tokens, step, size, length):
    """The batch of that step. The text starts again when it runs out."""
    starts = (step * size + np.arange(size)) * length
    return tokens.take(starts[:, None] + np.arange(length + 1), mode="wrap")


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, default=Path(llama.__file__), help="a UTF-8 text file")
    add("--model", default=llama_files.MODEL, help="a Hugging Face name or folder, or a GGUF file")
    add("--small", action="store_true", help="use a tiny seeded model")
    add("--full", action="store_true", help="train every weight, not LoRA adapters")
    add("--bits", type=int, choices=[4, 16], default=16, help="of the frozen weights")
    add("--budget", help="by default all that is free; on a CPU, 128MiB, or 384MiB in full")
    add("--host-budget", help="by default, most of what is free")
    add("--prompt", help="continued after training; the default is the start of the text")
    add("--steps", type=int, default=10, help="in all, counting those of a resumed run")
    add("--batch", type=int, default=1)
    add("--tokens", type=int, default=1024, help="in each row of a batch")
    add("--rate", type=float, help="the default is 1e-3 for LoRA and 5e-5 in full")
    add("--hardware", help="emulate a machine, such as colab")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="by default, the quickest")
    add("--state", type=Path, help="saved to, and resumed from; the default is in build/")
    add("--save-every", type=int, default=50, metavar="STEPS")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch, options.tokens, options.save_every) < 1:
        parser.error("--steps, --batch, --tokens and --save-every must be at least 1")
    try:
        options.text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    if not options.text.strip():
        parser.error("the text file is empty")
    if jax.default_backend() == "cpu":
        options.budget = options.budget or ("384MiB" if options.full else "128MiB")
    name = "small" if options.small else Path(options.model).name
    kind = "full" if options.full else "lora"
    options.state = options.state or Path("build", f"{name}-{kind}.safetensors")
    options.rate = options.rate or (5e-5 if options.full else 1e-3)
    return options


def checkpoint(state, steps):
    return {"trained": state[0], "moments": state[1], "steps": steps}


def train(path, pool, options):
    tokens = llama_files.encode(path, options.text)
    dtype = options.dtype or quickest_dtype(pool.hardware)
    config, state, frozen = start(path, pool, full=options.full, bits=options.bits, dtype=dtype)
    done, losses = 0, []
    if options.state.exists():
        try:
            saved = ab.load(options.state, pool, like=checkpoint(state, done))
        except ab.LayoutError:
            raise SystemExit(
                f"{options.state} is from another model or kind of training. Give another --state."
            ) from None
        state, done = (saved["trained"], saved["moments"]), saved["steps"]
        if done >= options.steps:
            print(f"{options.state} has had {done} steps. Raise --steps, or delete it.")
            return losses
        print(f"Resuming from {options.state}, after step {done}.")
    settings = {"config": config, "rate": options.rate, "dtype": dtype}
    # The state is saved as it goes, so it need not be held twice to survive a failure.
    step = ab.inplace(functools.partial(train_step, **settings), atomic=not options.full)
    plan = ab.plan(step, state, frozen, batch(tokens, 0, options.batch, options.tokens))
    print(f"In {dtype},", str(plan).partition("\nPlan for")[0])
    with tqdm(desc="Training", total=options.steps, initial=done, unit="step") as bar:
        while done < options.steps:
            ids = batch(tokens, done, options.batch, options.tokens)
            losses.append(step(state, frozen, ids).item())
            done += 1
            bar.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
            bar.update()
            if done % options.save_every == 0 or done == options.steps:
                ab.save(options.state, checkpoint(state, done))
    print("Losses:", *(f"{loss:.3f}" for loss in losses[-20:]))
    held, budget = pool.stats().peak_device_bytes / 2**20, pool.budget / 2**20
    print(f"The device held at most {held:.0f} of {budget:.0f} MiB. Saved to {options.state}.")
    if not options.full:
        folder = options.state.with_name(f"{options.state.stem}-adapters")
        llama_files.save_adapters(folder, config, state[0], options.model)
        print(f"PEFT can load the adapters from {folder}.")
    prompt = llama_files.encode(path, options.prompt) if options.prompt else tokens[:16]
    found = generate.generate(pool, config, frozen | state[0], prompt, 24, len(prompt) + 24, dtype)
    print(*(llama_files.decode(path, list(ids)) for ids in (prompt, found)), sep=" >>> ")
    return losses


def main(arguments=None):
    options = parse(arguments)
    pool = ab.MemoryPool(options.budget, host_budget=options.host_budget, hardware=options.hardware)
    with tempfile.TemporaryDirectory() as folder, pool:
        small = options.small and llama_files.write_small(folder)
        return train(small or llama_files.locate(options.model), pool, options)


if __name__ == "__main__":
    # The advice to raise the budget is not for a demonstration of a small one.
    warnings.filterwarnings("ignore", "This loop spends")
    try:
        main()
    except ab.AccelbufError as error:
        raise SystemExit(str(error)) from None
