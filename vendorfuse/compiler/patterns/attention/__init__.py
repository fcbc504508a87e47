"""Attention, as SDPA or written out.

`axes` follows a tensor through views, and `sdpa` and `written` read the two spellings. `decode` takes what they find
for a few new tokens, and `cache` and `heads` extend that. `prompt` takes it for many, with what `masks` and `runs` know
of its mask.
"""

from vendorfuse.compiler.ir.view import SDPA
from vendorfuse.compiler.patterns.attention import decode, prompt
from vendorfuse.compiler.patterns.attention.match import NAME
from vendorfuse.compiler.patterns.pattern import Pattern

PATTERN = Pattern(NAME, anchors=(SDPA, "_softmax"), match=decode.match_at, extend=decode.extend, combine=prompt.find)
