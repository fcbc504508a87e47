"""The graph as the patterns see it: ATen ops on immutable values, and a normal form for their arithmetic."""
