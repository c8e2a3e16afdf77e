"""A GPU for machines that have none: a stand-in for NVIDIA's driver, whose kernels run on an emulator of PTX."""

import functools


@functools.cache
def install():
    """Puts the stand-in in place for this process, and returns it. Call it before anything loads the driver."""
    from .driver import Driver
    from .libcuda import load

    driver = Driver()
    load(driver)
    return driver
