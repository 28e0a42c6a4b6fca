"""The readers of every profiler's file, the one table of ops, and the advice that follows from it."""
