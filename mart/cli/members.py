"""Give the overrides of a group's member, such as `attack.pgd.eps=2`, to the jobs that have it."""

from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mart.cli.arguments import OPTIONAL_GROUPS, key_of
from mart.storage.configs import is_hardening


def overrides_by_job(
    grid: list[list[str]], members_of: Callable[[list[str]], set[str]]
) -> list[list[str]]:
    """Leave out of each job what is meant for other jobs, and drop the jobs that then repeat.

    An override whose member no job has stays in all. As in a single run, it then adds that member
    or is refused.
    """
    if not any(map(member_of, grid[0])):
        return grid
    members = [members_of(job) for job in grid]
    of_any_job = set().union(*members)
    jobs: list[list[str]] = []
    for job, own in zip(grid, members, strict=True):
        fitted = [word for word in job if member_of(word) not in of_any_job - own]
        if fitted == job or fitted not in jobs:
            jobs.append(fitted)
    return jobs


def member_of(override: str) -> str | None:
    """Give `attack.pgd` for `attack.pgd.eps=2`, and None for an override of no member."""
    group, *path = key_of(override).split(".")
    return f"{group}.{path[0]}" if path and group in OPTIONAL_GROUPS else None


def members_in(config: DictConfig) -> set[str]:
    plain: Any = OmegaConf.to_container(config)
    members = set()
    for group in OPTIONAL_GROUPS:
        # A hardening's file leaves budgets behind. Only its test attacks run without being chosen.
        always_run = group == "attack" and is_hardening(plain)
        chosen = plain.get(group)
        for name, settings in chosen.items() if isinstance(chosen, dict) else ():
            if isinstance(settings, dict) and ("_target_" in settings or always_run):
                members.add(f"{group}.{name}")
    return members
