"""The routed MLPs of a mixture of experts, for a few tokens.

    before:  weights, chosen = logits.softmax(-1).topk(k)
             y = sum(weights * (down[chosen] @ (silu(gate[chosen] @ x) * (up[chosen] @ x))))
    after:   y = vendorfuse.experts(x, gate, down, up, logits=logits)

`projection` and `grouped` read the products, `hidden` what lies between them, and `router` what chooses the experts.
`match` puts them together.
"""

from vendorfuse.compiler.patterns.experts.match import NAME, find
from vendorfuse.compiler.patterns.pattern import Pattern

PATTERN = Pattern(NAME, combine=find)
