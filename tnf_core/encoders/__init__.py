"""PONP encoders, which map partial observations to a token distribution in one forward pass."""
