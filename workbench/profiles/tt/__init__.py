"""The ops CSV of Tenstorrent's profiler. Reading one needs no ttnn."""
