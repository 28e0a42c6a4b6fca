"""What the denoise notebook of 6f54892 imports."""
