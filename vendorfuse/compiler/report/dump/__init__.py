"""The dump: `change` keeps a graph before and after the pass, `folder` and `files` write it, the rest render it."""

from vendorfuse.compiler.dump.change import Change
from vendorfuse.compiler.dump.files import CannotWrite
from vendorfuse.compiler.dump.folder import Folder, write

__all__ = ["CannotWrite", "Change", "Folder", "write"]
