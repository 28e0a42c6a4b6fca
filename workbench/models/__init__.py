"""The networks under test, their weights and their input readers."""
