"""Errors that the user can put right."""


class UsageError(Exception):
    """Shown as one line, with exit code 2."""


def one_line(error: BaseException) -> str:
    first = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first}" if first else type(error).__name__
