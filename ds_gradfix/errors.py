"""The errors that reach users."""


class GradfixError(RuntimeError):
    """Base of every error that ds_gradfix raises."""


class SettingsError(GradfixError, ValueError):
    """A config key, environment variable, argument or patch id is not valid."""


class PatchError(GradfixError):
    """In strict mode, a patch that is needed could not be applied."""


class PeerError(GradfixError):
    """Another rank lacks the plugin, disagrees with this one, or has failed."""


class MismatchError(GradfixError):
    """A check that was told to raise has found wrong gradients or weights."""


class BoundaryError(GradfixError):
    """A value cannot cross between pipeline stages."""
