"""Torch's private names and the differences between its releases.

Dynamo and Inductor are imported inside the functions: importing them changes global state.
"""

# ruff: noqa: F403
from vendorfuse.torch_compat.aot_autograd import *
from vendorfuse.torch_compat.autograd import *
from vendorfuse.torch_compat.dynamo import *
from vendorfuse.torch_compat.inductor import *
from vendorfuse.torch_compat.kernel_table import *
from vendorfuse.torch_compat.launching import *
from vendorfuse.torch_compat.sizes import *
from vendorfuse.torch_compat.tensors import *
