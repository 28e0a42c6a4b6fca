"""How fast is a port, how far is that from the floor, and is it still right?

>>> import workbench as wb
>>> wb.measure(model, x)
>>> wb.check_port(model, port, x).first_bad

__init__.pyi lists the public names. Each is imported on first use, so `import workbench` costs nothing.
"""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
