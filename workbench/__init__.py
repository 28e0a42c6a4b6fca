"""How fast is a port, how far is that from the floor, and is it still right?

__init__.pyi lists the public names. Each is imported on first use, so `import workbench` costs nothing.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
