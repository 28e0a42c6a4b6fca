"""What one notebook alone needs: its parameters, its port protocol, its plots and its legacy output."""
