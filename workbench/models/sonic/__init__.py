"""SONIC, NVIDIA's motion-tracking policy for the Unitree G1: three encoders, a quantiser and a decoder."""
