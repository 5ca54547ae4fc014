"""Fine-tunes a Llama-family model on a text file, with LoRA or in full, inside a memory budget."""

import argparse
import functools
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import optax
from tqdm import tqdm

import accelbuf as ab
from examples import llama, llama_files


def optimiser(rate):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))


def train_step(state, frozen, ids, *, config, rate, dtype):
    """One update of the trained weights. The `frozen` ones are only read."""
    trained, moments = state
    differentiated = jax.value_and_grad(lambda own: llama.loss(config, frozen | own, ids, dtype))
    loss, gradients = differentiated(trained)
    updates, moments = optimiser(rate).update(gradients, moments, trained)
    return (optax.apply_updates(trained, updates), moments), loss


def new_lora_state(config, key):
    adapters = llama.new_adapters(config, key)
    return adapters, optimiser(0.0).init(adapters)


def plan_lora(config, tokens, **options):
    """The plan of a LoRA step in bfloat16. It needs no weights, only their shapes."""
    state = jax.eval_shape(functools.partial(new_lora_state, config), jax.random.key(0))
    step = ab.inplace(functools.partial(train_step, config=config, rate=1e-3, dtype="bfloat16"))
    ids = jax.ShapeDtypeStruct((1, tokens + 1), np.int32)
    return ab.plan(step, state, llama.shapes(config), ids, **options)


def start(path, pool, *, full):
    """The model's config, a new training state, and the frozen weights."""
    # Small updates would vanish in bfloat16, so weights that are trained are kept in float32.
    config, weights = llama_files.load(path, pool, "float32" if full else "bfloat16")
    if not full:
        new = ab.jit(functools.partial(new_lora_state, config), pool=pool)
        return config, new(jax.random.key(0)), weights
    if any(weight.opaque_fact for weight in weights.values()):
        raise SystemExit(f"{path} is quantised, so it can only be trained with LoRA.")
    return config, (weights, ab.jit(optimiser(0.0).init)(weights)), {}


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
    add("--budget", help="the default is 128MiB for LoRA and 384MiB in full")
    add("--steps", type=int, default=10, help="in all, counting those of a resumed run")
    add("--batch", type=int, default=1)
    add("--tokens", type=int, default=1024, help="in each row of a batch")
    add("--rate", type=float, help="the default is 1e-3 for LoRA and 5e-5 in full")
    add("--hardware", help="rehearse for an accelerator, such as T4")
    add("--dtype", choices=["float32", "bfloat16"], help="of the arithmetic; by default, by device")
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
    options.budget = options.budget or ("384MiB" if options.full else "128MiB")
    name = "small" if options.small else Path(options.model).name
    kind = "full" if options.full else "lora"
    options.state = options.state or Path("build", f"{name}-{kind}.safetensors")
    options.rate = options.rate or (5e-5 if options.full else 1e-3)
    options.dtype = options.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    return options


def checkpoint(state, steps):
    return {"trained": state[0], "moments": state[1], "steps": steps}


def train(path, pool, options):
    tokens = llama_files.encode(path, options.text)
    config, state, frozen = start(path, pool, full=options.full)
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
    settings = {"config": config, "rate": options.rate, "dtype": options.dtype}
    step = ab.inplace(functools.partial(train_step, **settings))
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
    return losses


def main(arguments=None):
    options = parse(arguments)
    with (
        tempfile.TemporaryDirectory() as folder,
        ab.MemoryPool(options.budget, hardware=options.hardware) as pool,
    ):
        small = options.small and llama_files.write_small(folder)
        return train(small or llama_files.locate(options.model), pool, options)


if __name__ == "__main__":
    # The advice to raise the budget is not for a demonstration of a small one.
    warnings.filterwarnings("ignore", "This loop spends")
    try:
        main()
    except ab.AccelbufError as error:
        raise SystemExit(str(error)) from None
