"""Continues a prompt with a Llama-family model, whose key-value cache need not fit the device.

python -m examples.generate --budget 32MiB --context 2048
"""

import argparse
import functools

import numpy as np

import accelbuf as ab
from accelbuf.sizes import format_size
from examples import llama, llama_files


def generate(pool, config, weights, prompt, count, context, dtype="float32"):
    """The `count` likeliest tokens, one after another. Each writes only its own slot."""
    if len(prompt) + count > context:
        raise SystemExit(f"{len(prompt)} + {count} tokens do not fit a context of {context}.")
    cache = ab.jit(functools.partial(llama.new_cache, config, 1, context, dtype), pool=pool)()
    decode = ab.inplace(llama.decode, static_argnames="config")
    ids, start, found = np.asarray(prompt, np.int32)[None], 0, []
    for _ in range(count):
        token = decode(cache, weights, ids, np.int32(start), config=config)
        ids, start = token.to_host(), start + ids.shape[1]
        found.append(int(ids[0, 0]))
    ab.free(cache)
    return found


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default=llama_files.MODEL, help="a name, a folder or a GGUF file"
    )
    parser.add_argument("--prompt", default="The three primary colours are")
    parser.add_argument("--tokens", type=int, default=12)
    parser.add_argument("--context", type=int, default=2048, help="the length of the cache")
    parser.add_argument("--budget", default="64MiB")
    parser.add_argument("--hardware", help="emulate an accelerator, such as T4")
    options = parser.parse_args(arguments)
    path = llama_files.locate(options.model)
    with ab.MemoryPool(options.budget, hardware=options.hardware) as pool:
        config, weights = llama_files.load(path, pool, "float32")
        prompt = llama_files.encode(path, options.prompt)
        found = generate(pool, config, weights, prompt, options.tokens, options.context)
        print(options.prompt + llama_files.decode(path, found))
        stats = pool.stats()
        print(
            f"{format_size(stats.bytes_to_device)} up, {format_size(stats.bytes_from_device)} down"
        )
    return found


if __name__ == "__main__":
    main()
