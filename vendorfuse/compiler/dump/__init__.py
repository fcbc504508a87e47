"""The graph dump: `change` keeps a graph before and after the pass, `folder` writes it, the rest render it."""

from vendorfuse.compiler.dump.change import Change
from vendorfuse.compiler.dump.folder import Folder, write

__all__ = ["Change", "Folder", "write"]
