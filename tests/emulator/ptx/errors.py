class PtxError(Exception):
    """The PTX was refused at load."""


class Fault(Exception):
    """A launch or an access did what hardware refuses, or what the manual leaves undefined."""
