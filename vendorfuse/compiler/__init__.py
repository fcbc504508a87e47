"""The backend: see a Dynamo graph as ATen, find patterns, select among them, rewrite, and report."""
