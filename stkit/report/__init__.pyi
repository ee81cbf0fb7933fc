from . import sections as sections
from ._build import build as build
from ._build import check_parameters as check_parameters
from ._build import find_template as find_template
from ._build import templates as templates
from ._index import index as index
from ._kernel import Kernel as Kernel
