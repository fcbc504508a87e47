"""The fused ops (`ops`), what runs their kernels (`runtime`), and each device's launch settings (`targets`)."""
