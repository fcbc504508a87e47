"""Each file changes one thing in torch for which it has no hook, and says why, on which releases and until when."""
