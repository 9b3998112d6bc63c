"""The benchmark behind `narrowgemm bench`, for scripts that want their own shapes or labels."""

from narrowgemm.bench._results import Case, Results, Timing
from narrowgemm.bench._run import run, time_variants
from narrowgemm.bench._suite import Options

__all__ = ["Case", "Options", "Results", "Timing", "run", "time_variants"]
