"""Fetches GPT-2 from Hugging Face, or makes a stand-in when there is no network."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import accelbuf as ab
from examples import gpt2

MODEL = "openai-community/gpt2"
SMALL = {"layers": 4, "width": 128, "vocabulary": 4096, "positions": 256}


class Checkpoint(NamedTuple):
    path: Path
    tokenizer: Tokenizer | None  # a stand-in has none, and reads text as bytes

    def encode(self, text):
        return self.tokenizer.encode(text).ids if self.tokenizer else list(text.encode())

    def decode(self, ids):
        return self.tokenizer.decode(ids) if self.tokenizer else " ".join(map(str, ids))

    def load(self, pool):
        weights = ab.load(self.path, pool)
        return {name: w for name, w in weights.items() if not name.endswith(".attn.bias")}


def fetch(small=False):
    if small:
        return _seeded(**SMALL)
    try:
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        return Checkpoint(Path(hf_hub_download(MODEL, "model.safetensors")), tokenizer)
    except OSError as error:
        print(f"Could not download {MODEL} ({type(error).__name__}): is there no network?")
        print("Running the same model on seeded weights, so its text is only token numbers.")
        return _seeded()


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="accelbuf-example-")  # removed at exit


def _seeded(**sizes):
    path = Path(_scratch().name, "model.safetensors")
    with ab.MemoryPool("1MiB") as pool:
        weights = gpt2.seeded_weights(**sizes)
        ab.save(path, {name: pool.put(value, residency="disk") for name, value in weights})
    return Checkpoint(path, None)
