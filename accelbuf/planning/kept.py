"""Caches the search's choice: in this process, and beside JAX's compilation cache if that is on.

Only the candidate is cached. The passes make the same plan from it again, so a cache hit shortens
planning and changes nothing else.
"""

import contextlib
import functools
import hashlib
import json
import tempfile
from collections.abc import Hashable
from pathlib import Path

from accelbuf.cache import Cache
from accelbuf.compat import caching
from accelbuf.planning.candidates import Candidate
from accelbuf.planning.ir.keys import digest
from accelbuf.planning.rules.costs import Microbatches

_recent: Cache[str, Candidate] = Cache(1024)


def name_of(key: Hashable) -> str:
    """A cache entry's name: a digest of `key`, the compiler's settings and accelbuf's source."""
    return digest((key, caching.compiler_settings(), _own_version()))


def read(name: str) -> Candidate | None:
    """The candidate cached under `name`. None if there is none, or if its file is damaged."""
    if (found := _recent.peek(name)) is None and (path := _path(name)) is not None:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            record = json.loads(path.read_bytes())
            fields = record["candidate"]
            if record["checksum"] == _checksum(name, fields):
                return Candidate(**fields | {"microbatches": Microbatches[fields["microbatches"]]})
    return found


def write(name: str, candidate: Candidate) -> None:
    _recent.put(name, candidate)
    if (path := _path(name)) is None:
        return
    fields = candidate._asdict() | {"microbatches": candidate.microbatches.name}
    with contextlib.suppress(OSError):  # the folder may be read-only, or full
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            record = {"candidate": fields, "checksum": _checksum(name, fields)}
            (new := Path(folder, path.name)).write_text(json.dumps(record), "utf-8")
            new.replace(path)


def _path(name: str) -> Path | None:
    folder = caching.local_folder()
    return folder and folder / "accelbuf" / f"{name}.json"


def _checksum(name: str, fields: object) -> str:
    return hashlib.sha256(json.dumps([name, fields]).encode()).hexdigest()


@functools.cache
def _own_version() -> str:
    """A digest of accelbuf's source, since the version number misses changes between commits."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
