"""The row norms. `rms` and `layer` match at an anchor, and the others extend such a match at one of its ends."""
