"""The routed MLPs of a mixture of experts, for a few tokens."""
