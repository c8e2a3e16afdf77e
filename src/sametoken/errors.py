"""Every error that a user can cause is a `SametokenError`."""


class SametokenError(Exception):
    """The base of all sametoken's errors. The message names the cause."""


class ArgumentError(SametokenError, ValueError):
    """An option, a parameter or a prompt is invalid."""


class ContextError(ArgumentError):
    """A request does not fit in the model's context."""


class CacheError(ArgumentError):
    """A request might not fit in the KV cache."""


class ModelError(SametokenError, ValueError):
    """A model cannot be found, is damaged, or needs something that sametoken does not have."""


class SpeechModelError(ModelError):
    """A speech model was given where a text model is needed."""


class ResourceError(SametokenError):
    """The machine has too little memory or disk space."""


class DeviceLostError(ResourceError):
    """A GPU has failed, and this process cannot use it any more."""


class MissingExtraError(SametokenError, ImportError):
    """An optional dependency is not installed."""
