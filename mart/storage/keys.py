"""The dotted keys of a run's settings, for the layers that know no Hydra."""

EFFORT_KEYS = ("steps", "queries", "max_gradients")  # an attack runs once for each value of a list


def is_under(key: str, *parents: str) -> bool:
    """Whether a dotted key is one of `parents`, or lies inside one."""
    return f"{key}.".startswith(tuple(f"{parent}." for parent in parents))
