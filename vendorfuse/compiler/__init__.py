"""The backend: see a Dynamo graph as ATen, find patterns, choose among them, rewrite, and report."""
