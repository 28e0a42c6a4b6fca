"""Autoware's Point Transformer V3: segmentation and detection on lidar points."""
