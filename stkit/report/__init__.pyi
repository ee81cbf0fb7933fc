from . import sections
from ._build import build
from ._index import index
from ._kernel import Kernel
from ._templates import check_parameters, find_template, templates

__all__ = ["Kernel", "build", "check_parameters", "find_template", "index", "sections", "templates"]
