from . import datasets as datasets
from . import io as io
from . import metrics as metrics
from . import pipeline as pipeline
from . import pl as pl
from . import pp as pp
from . import report as report
from . import serve as serve
from . import tl as tl
from .errors import InputError as InputError
from .errors import SolverError as SolverError

__version__: str
