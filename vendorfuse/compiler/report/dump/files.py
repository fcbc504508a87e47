"""Write and remove a dump's files, and no others: the folder may hold the user's own, under any name."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

_MANIFEST = ".vendorfuse-files"  # after the header, a line with the digest and the name of each file written
_HEADER = "Files that vendorfuse wrote, and may replace:\n"
_PARTIAL = ".vendorfuse-partial"
_NAMES = re.compile(r"index\.html|report\.(json|txt)|graph_\d+/(kernels/)?\w+\.(diff|py|dot|txt|ptx|amdgcn)")


class CannotWrite(OSError):
    pass


class Files:
    """Those of one folder, by their names within it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def start(self, needed: list[str]) -> None:
        """Remove an earlier dump's graphs, unless a file that is not ours has one of these names."""
        with self._writing():
            if self.path.exists() and not self.path.is_dir():
                raise NotADirectoryError("it is a file, not a folder")
            self.path.mkdir(parents=True, exist_ok=True)
            for name in needed:
                self._require_free(name)
            for file in [*self.path.glob("graph_*/*"), *self.path.glob("graph_*/kernels/*")]:
                if file.name.endswith(_PARTIAL) or self._is_ours(file.relative_to(self.path).as_posix()):
                    self._remove(file)
            kept = [_entry(name, (self.path / name).read_bytes()) for name in needed if self._is_ours(name)]
            self._replace(_MANIFEST, "".join([_HEADER, *kept]))

    def write(self, texts: Mapping[str, str]) -> None:
        with self._writing():
            for name, text in texts.items():
                self._require_free(name)
                with (self.path / _MANIFEST).open(
                    "a", encoding="utf-8"
                ) as manifest:  # first, as the process may be killed
                    manifest.write(_entry(name, text.encode()))
                self._replace(name, text)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CannotWrite(f"cannot write to {self.path}: {error}") from error

    def _require_free(self, name: str) -> None:
        if os.path.lexists(self.path / name) and not self._is_ours(name):
            raise FileExistsError(
                f"its {name} would be overwritten, and may be yours; move it, or choose another folder"
            )

    def _is_ours(self, name: str) -> bool:
        file, manifest = self.path / name, self.path / _MANIFEST
        if not _NAMES.fullmatch(name) or file.is_symlink() or not file.is_file() or not manifest.exists():
            return False
        listed = manifest.read_text("utf-8", errors="replace")
        is_damaged = not listed.startswith(_HEADER)  # and the dump with it, so that only names are left to go by
        return is_damaged or _entry(name, file.read_bytes()) in listed

    def _replace(self, name: str, text: str) -> None:
        """Neither a reader nor the next run finds half a file."""
        partial = self.path / (name + _PARTIAL)
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8", newline="")
        partial.replace(self.path / name)

    def _remove(self, file: Path) -> None:
        """With the graph's folders that it leaves empty."""
        file.unlink()
        for folder in file.relative_to(self.path).parents[:-1]:
            with contextlib.suppress(OSError):
                (self.path / folder).rmdir()


def _entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n"
