"""Why an agent will not start."""


class CannotStart(Exception):
    """The message tells the operator what to change."""


class CannotEnforce(CannotStart):
    pass


class DiscoveryFailed(CannotStart):
    """Once the agent runs, this only makes its readings stale."""


class NoGpus(DiscoveryFailed):
    """The machine has no NVIDIA card at all, as against one whose driver is in trouble."""
