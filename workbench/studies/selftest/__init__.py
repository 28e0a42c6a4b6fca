"""Every path of the device in hand, at a small size: the parts of `workbench selftest`."""
