"""Finds the tensors behind a path: a file, a shard index or a folder."""

import json
import re
from pathlib import Path, PureWindowsPath

from accelbuf.errors import MissingFileError, StorageError
from accelbuf.formats import gguf, gguf_header, npy, safetensors
from accelbuf.formats.entry import Entry
from accelbuf.memory.tiers.files import OpenFile

_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_SUFFIXES = ".gguf", ".json", ".npy", ".npz", ".safetensors"


def find_entries(path: Path, spill_dir: Path) -> dict[str, Entry]:
    if path.is_dir():
        return _folder(path)
    if _HUB_NAME.fullmatch(str(path)) and not (path.parent.exists() or path.suffix in _SUFFIXES):
        raise MissingFileError(
            f"{path} is not a file or a folder. If it names a model on the Hugging Face Hub, "
            f"download it first: ab.load(huggingface_hub.snapshot_download({str(path)!r}), pool)."
        )
    file = OpenFile(path)
    start = file.head(len(npy.MAGIC))
    if start == npy.MAGIC:
        return npy.read_array(file)
    archive = npy.read_archive(file, spill_dir) if start.startswith(npy.ZIP_MAGICS) else None
    if archive is not None:
        return archive
    return _index(path) if path.suffix.lower() == ".json" else _checkpoint(file)


def _checkpoint(file: OpenFile) -> dict[str, Entry]:
    is_gguf = file.head(len(gguf_header.MAGIC)) == gguf_header.MAGIC
    return gguf.read_entries(file) if is_gguf else safetensors.read_entries(file)


def _folder(folder: Path) -> dict[str, Entry]:
    # Hidden files are a save in progress, or the resource forks that macOS leaves.
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    files = _without_stale_shards(files)
    for suffix in (".safetensors.index.json", ".safetensors", ".gguf"):
        if found := [path for path in files if path.name.lower().endswith(suffix)]:
            break
    else:
        pickles = [
            path.name for path in files if path.suffix.lower() in (".bin", ".pt", ".pth", ".ckpt")
        ]
        hint = f" {pickles[0]} is likely a pickle, which accelbuf never loads." if pickles else ""
        if arrays := [path.name for path in files if path.suffix.lower() in (".npy", ".npz")]:
            hint = f" Load NumPy's files, such as {arrays[0]}, one at a time."
        if any((folder / name).exists() for name in ("zarr.json", ".zarray", ".zgroup")):
            hint = " It is a Zarr store: open it with zarr.open, and pass the array itself."
        if (folder / "_CHECKPOINT_METADATA").exists():
            hint = " It is an Orbax checkpoint: restore it with ab.orbax_handler(pool)."
        raise MissingFileError(f"{folder} holds no .safetensors or .gguf file.{hint}")
    if suffix.endswith(".json"):
        if len(found) > 1:
            raise StorageError(
                f"{folder} holds several shard indexes, {[p.name for p in found]}. Load one."
            )
        return _index(found[0])
    if suffix == ".gguf":  # keep one part of each split file, since reading it finds the others
        found = list({gguf.PART.sub("-part", path.name): path for path in found}.values())
    else:
        _check_numbering(found)
    entries: dict[str, Entry] = {}
    for path in found:
        more = _checkpoint(OpenFile(path))
        if repeated := entries.keys() & more.keys():
            raise StorageError(
                f"{folder} holds tensor {min(repeated)!r} in {path.name} and in another file too, "
                "so it is not one checkpoint. Load one file."
            )
        entries |= more
    return entries


def _without_stale_shards(files: list[Path]) -> list[Path]:
    """As in transformers, `model.safetensors` wins over what an earlier, sharded save has left."""
    names = {path.name: path for path in files}
    single, index = names.get("model.safetensors"), names.get("model.safetensors.index.json")
    if single is None:
        return files
    if index is None:
        return [path for path in files if not _SHARD.fullmatch(path.name)]
    text = OpenFile(index).head(safetensors.LARGEST_HEADER)
    # An index that lists `model.safetensors` shows it to be one of the current shards.
    return files if b'"model.safetensors"' in text else [single]


def _check_numbering(paths: list[Path]) -> None:
    """Raises if names such as `model-00001-of-00003` show that a shard with no index is missing."""
    totals = [path.stem.rpartition("-of-")[2] for path in paths if "-of-" in path.stem]
    for total in {total for total in totals if total.isdecimal()}:
        if totals.count(total) < int(total):
            found = f"{totals.count(total)} of {int(total)}"
            raise MissingFileError(f"{paths[0].parent} is missing a shard: it has {found}.")


def _index(path: Path) -> dict[str, Entry]:
    file = OpenFile(path)
    if file.size > safetensors.LARGEST_HEADER:
        limit = f"{safetensors.LARGEST_HEADER:,} bytes"
        raise StorageError(f"{path} is too large for a shard index: the limit is {limit}.")
    data = file.read_bytes(0, file.size)
    try:
        shards = dict(json.loads(data)["weight_map"])
        names = {shard: PureWindowsPath(shard) for shard in shards.values()}  # takes either slash
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = "it is not JSON with a 'weight_map' of file names"
        cause += f" ({error})" if isinstance(error, json.JSONDecodeError) else ""
        cause = safetensors.impostor(data[:512]) or cause
        raise StorageError(f"{path} is not a shard index: {cause}.") from None
    contents = {}
    for shard, name in names.items():
        if name.anchor or ".." in name.parts or "\0" in shard:
            raise StorageError(
                f"{path} points outside its folder, to {shard!r}, so it is not loaded."
            )
        try:
            contents[shard] = _checkpoint(OpenFile(path.parent.joinpath(*name.parts)))
        except MissingFileError:
            raise MissingFileError(
                f"{path} lists the shard {shard!r}, which is missing. Download it too."
            ) from None
    for tensor, shard in shards.items():
        if tensor not in contents[shard]:
            raise StorageError(
                f"{path} says that {shard!r} holds tensor {tensor!r}, but it does not."
            )
    return {tensor: contents[shard][tensor] for tensor, shard in shards.items()}
