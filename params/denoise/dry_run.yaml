# Bytes, floors and config tables for a p150, with no device.
version: n16
dry_run: true
target: p150
