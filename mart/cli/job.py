"""An earlier spelling of `mart.job`."""

from mart.job import Job

__all__ = ["Job"]
