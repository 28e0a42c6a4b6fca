"""What the sonic_scaling notebook of 6f54892 imports."""
