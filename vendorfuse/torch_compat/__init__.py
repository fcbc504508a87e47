"""Torch's private names and the differences between its releases. What changes torch's behaviour is in `patches`.

Dynamo and Inductor are imported inside the functions: importing them changes global state.
"""
