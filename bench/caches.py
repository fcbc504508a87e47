"""The compilers' caches for the rows that are not yet measured, and how long each took to fill."""

import json
import shutil
from pathlib import Path
from urllib.parse import quote

from bench.suite import Job
from vendorfuse.cli.errors import UsageError, blaming

Seconds = list[float | None]  # cold, then warm
_MARK = "made-by-bench.models"


def claim(folder: str, emptied: bool) -> None:
    """It is removed whole in the end, so it must be one that we made."""
    path = Path(folder)
    with blaming(f"cannot write {path}"):
        if (path / _MARK).exists():
            if not emptied:
                return
            shutil.rmtree(path)
        path.mkdir(exist_ok=True)
        if any(path.iterdir()):
            raise UsageError(f"{path} holds something other than the suite's compiles; move it, or name another file")
        (path / _MARK).touch()


def of(folder: str, job: Job) -> Path:
    """Each contender has a folder of its name in this one."""
    return Path(folder, "rows", quote(job.name, safe="")[-200:])


def times(folder: str, job: Job, name: str) -> Seconds:
    try:
        return list(json.loads((of(folder, job) / f"{name}.json").read_text()))
    except (OSError, ValueError):
        return []


def note(folder: str, job: Job, name: str, seconds: float | None) -> None:
    of(folder, job).mkdir(parents=True, exist_ok=True)
    (of(folder, job) / f"{name}.json").write_text(json.dumps([*times(folder, job, name), seconds]))


def are_half_filled(folder: str, job: Job, name: str) -> bool:
    """By a compile that was interrupted. The next goes on from there, so its time is not a cold one."""
    return (of(folder, job) / name).exists() and not times(folder, job, name)


def remove(folder: str, job: Job) -> None:
    shutil.rmtree(of(folder, job), ignore_errors=True)


def remove_if_unused(folder: str) -> None:
    if not any(Path(folder).glob("rows/*")):
        shutil.rmtree(folder, ignore_errors=True)
