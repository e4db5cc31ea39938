"""Settings: `schema` says what they are, and `sources` reads them from files, variables and flags."""

from pdmesh.config.schema import Config

__all__ = ["Config"]
