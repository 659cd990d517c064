"""An earlier spelling of `mart.console`."""

from mart.console import collected_warnings, say

__all__ = ["collected_warnings", "say"]
