"""Downloading once into a cache, checked by hash."""

import dataclasses
import hashlib
import os
import pathlib


@dataclasses.dataclass(frozen=True)
class Remote:
    name: str
    mirrors: tuple[str, ...]  # Each ends in a slash.
    sha256: str | None = None
    git_sha1: str | None = None  # For a file whose only published digest is git's.


def fetch(remote: Remote) -> str:
    """The file's path in the cache.

    Pooch downloads under a temporary name and renames after its check, so neither an interruption
    nor a second process leaves a part of a file there.
    """
    import pooch  # It takes as long to import as the rest of tfgradkit.

    cache = os.path.expanduser(os.environ.get("TFGRADKIT_CACHE") or pooch.os_cache("tfgradkit"))
    os.makedirs(cache, exist_ok=True)
    cached = pathlib.Path(cache, remote.name)
    if cached.exists() and not _git_digest_fits(remote, cached):
        cached.unlink(missing_ok=True)

    def download(url: str, target: str, owner: object) -> None:
        pooch.HTTPDownloader(progressbar=True, timeout=30, chunk_size=2**16)(url, target, owner)
        if not _git_digest_fits(remote, pathlib.Path(target)):
            raise ValueError(f"its git hash is not {remote.git_sha1}")

    failures = []
    for url in (mirror + remote.name for mirror in remote.mirrors):
        try:
            return pooch.retrieve(url, remote.sha256, remote.name, cache, downloader=download)
        except (OSError, ValueError) as error:
            failures.append(f"  {url}: {error}")
    raise OSError(
        f"Could not download {remote.name}. Fetch it yourself, and pass its folder as `path=`. "
        "Tried:\n" + "\n".join(failures)
    )


def _git_digest_fits(remote: Remote, file: pathlib.Path) -> bool:
    if remote.git_sha1 is None:
        return True
    data = file.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest() == remote.git_sha1
