"""The earlier name of `mart.data.street_drawing`."""

from mart.data.street_drawing import *  # noqa: F403
