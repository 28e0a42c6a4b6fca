"""What the your_model notebook of 6f54892 imports."""
