"""Reports: a notebook template, run by papermill on saved results, as one HTML file that opens offline."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
