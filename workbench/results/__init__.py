"""Finished runs: loading them, comparing them and publishing them."""
