"""Matrix products in plain Triton, and the epilogue that they share with the Gluon ones."""
