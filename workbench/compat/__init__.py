"""Modules that released notebooks import and new code does not. They only adapt: nothing is computed here.

Each folder is added to the search path of the study of its name, so `workbench.studies.denoise.figures` is
`denoise/figures.py`. Nothing else may import them. tests/test_released.py runs the released notebooks.
"""
