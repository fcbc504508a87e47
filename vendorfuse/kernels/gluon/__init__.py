"""Kernels for one architecture each. Imported only when one is chosen: the vendors' forks have no Gluon."""
