"""One module for each `workbench` command."""
