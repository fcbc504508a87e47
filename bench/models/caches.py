"""The compilers' caches for the rows that are not yet measured, and how long each took to fill."""

import json
import shutil
from pathlib import Path
from urllib.parse import quote

from bench.models.suite import Job
from vendorfuse.benchmark.errors import UsageError, as_usage_error

_MARK = "made-by-bench.models"


def claim(folder: str, emptied: bool) -> None:
    """It is removed whole in the end, so it must be one that we made."""
    path = Path(folder)
    with as_usage_error(f"cannot write {path}"):
        if (path / _MARK).exists():
            if not emptied:
                return
            shutil.rmtree(path)
        path.mkdir(exist_ok=True)
        if any(path.iterdir()):
            raise UsageError(f"{path} holds something other than the suite's compiles; move it, or name another file")
        (path / _MARK).touch()


def folder_of(folder: str, job: Job) -> Path:
    """Each contender has a folder of its name in this one."""
    return Path(folder, "rows", quote(job.name, safe="")[-200:])


def is_filled(folder: str, job: Job, name: str) -> bool:
    return (folder_of(folder, job) / f"{name}.json").exists()


def cold_time(folder: str, job: Job, name: str) -> float | None:
    try:
        return json.loads((folder_of(folder, job) / f"{name}.json").read_text())
    except (OSError, ValueError):
        return None


def record_time(folder: str, job: Job, name: str, seconds: float | None) -> None:
    folder_of(folder, job).mkdir(parents=True, exist_ok=True)
    (folder_of(folder, job) / f"{name}.json").write_text(json.dumps(seconds))


def was_interrupted(folder: str, job: Job, name: str) -> bool:
    """By a compile that was interrupted. The next goes on from there, so its time is not a cold one."""
    return (folder_of(folder, job) / name).exists() and not is_filled(folder, job, name)


def remove(folder: str, job: Job) -> None:
    shutil.rmtree(folder_of(folder, job), ignore_errors=True)


def remove_if_unused(folder: str) -> None:
    if not any(Path(folder).glob("rows/*")):
        shutil.rmtree(folder, ignore_errors=True)
