"""A picture in Graphviz's language."""

import os

from vendorfuse.compiler.report.dump.change import Picture


def render(picture: Picture) -> str:
    lines = ["digraph {", '  node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=10];']
    for name, node in picture.graph.nodes(data=True):
        region = node.get("region")
        title = name if node["op"] == "input" else node["op"]
        label = title, node["result"], node["module"], os.path.basename(node["source"]), region and region.label
        colour = region.colour if region else "white"
        lines.append(f'  {_quoted(name)} [label={_quoted(*filter(None, label))}, fillcolor="{colour}"];')
    lines += [f"  {_quoted(earlier)} -> {_quoted(later)};" for earlier, later in picture.graph.edges]
    return "\n".join([*lines, "}", ""])


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and HTML entities even inside quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})
    return '"' + "\n".join(lines).translate(escapes) + '"'
