"""TEMPORARY"""

from typing import Any

from qfleet.config.layers import new_config
from qfleet.config.resolve import Facts, LogSize


def sized_for(log: LogSize, fields: Any, config: Any, named: Any) -> dict[str, Any]:
    size = max((x.size for x in fields if x.is_image), default=0)
    given = {
        n: x for n, x in config.flat().items() if n in named or n in ("memory", "data", "agent")
    }
    new = new_config(None, given, Facts(log=log, image_size=size))
    names = ("steps", "target_update_period", "n_step", "learning_rate", "batch_size")
    return {name: getattr(new, name) for name in names}
