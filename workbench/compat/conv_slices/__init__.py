"""What the conv_slices notebook of 6f54892 imports."""
