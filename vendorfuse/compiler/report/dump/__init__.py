"""The dump: `change` keeps a graph before and after the pass, `folder` and `files` write it, the rest render it."""

from vendorfuse.compiler.report.dump.change import Change
from vendorfuse.compiler.report.dump.files import CannotWrite
from vendorfuse.compiler.report.dump.folder import Folder, write

__all__ = ["CannotWrite", "Change", "Folder", "write"]
