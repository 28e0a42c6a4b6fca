"""What the pi05_views notebook of 6f54892 imports."""
