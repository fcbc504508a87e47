"""What each fused op means, its autograd, and the kernels and launch settings for each target."""
