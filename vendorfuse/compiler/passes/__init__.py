"""The passes that `pipeline` runs over a graph, one in each file."""
