"""Where Inductor's default behaviour would give a wrong result, whether or not anything is fused."""
