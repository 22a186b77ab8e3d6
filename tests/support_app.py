"""The support app on its sample, with other settings."""

from tightrein.apps.support import Config, make
from tightrein.kit import sample


def support(**settings):
    """The desk and the parcel agent."""
    return make(Config(**{"policies": sample("support").with_name("policies")} | settings))
