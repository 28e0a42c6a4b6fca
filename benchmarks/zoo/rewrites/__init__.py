"""Networks from transformers, each with a second implementation that shares none of its names."""
