"""Respell calls that Inductor would get wrong, whether or not a kernel of ours could take them."""

import torch
from torch.fx import Graph

from vendorfuse.compiler.ir.value import Value, reduced_dims
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.passes.state import Declined, GraphState


def respell_misshapen_norms(state: GraphState) -> None:
    if norms := _misshapen_norms(state.view):
        if state.edits:
            _respell(state.gm.graph, norms)
            state.gm.recompile()
        raise Declined("torch traced a norm over an axis of length one to the wrong shape")


def _misshapen_norms(view: AtenView) -> list[Value]:
    """Before torch 2.12, a traced norm keeps a reduced axis of length one if its number is negative."""
    return [
        norm
        for norm in view.values
        if norm.op == "linalg_vector_norm"
        and not norm.args["keepdim"]
        and len(norm.shape) + len(reduced_dims(norm)) > len(norm.operands[0].shape)
        and norm.fx_nodes
        and norm.operands[0].fx_nodes
    ]


def _respell(graph: Graph, norms: list[Value]) -> None:
    """Without reading a rank, since every shape after the first such norm may be wrong."""
    for norm in reversed(norms):  # one may read another
        node, dim = norm.node, norm.args["dim"]
        args = (norm.operands[0].fx_nodes[0], float(norm.args["ord"]), dim, True)
        with graph.inserting_before(node):
            kept = graph.call_function(torch.linalg.vector_norm, args, {"dtype": norm.args["dtype"]})
            squeezed = graph.call_method("squeeze", (kept, dim))
        node.replace_all_uses_with(squeezed, propagate_meta=True)
        graph.erase_node(node)
