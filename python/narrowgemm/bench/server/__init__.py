"""The benchmark behind `narrowgemm bench server`, for scripts that want their own contenders."""

from narrowgemm.bench.server._models import Model, load_model
from narrowgemm.bench.server._options import OURS, STOCK, UNQUANTISED, Contender, Options
from narrowgemm.bench.server._run import run

__all__ = ["OURS", "STOCK", "UNQUANTISED", "Contender", "Model", "Options", "load_model", "run"]
