"""A plugin for `make test-cuda`, which fails a run on the emulator unless every kernel was launched in a passing test.

The launch must be in a test of a pinned digest. Kernels that no digest can reach are listed here, and those must be
launched by another test in this folder, which compares any output with the CPU's.
"""

import fnmatch

import pytest

NOT_IN_DIGESTS = {
    "embed_*": "a pinned model has one embedding, so most types of weights never are one",
    "*_grouped_int8_32_*": "no pinned checkpoint has this type",
    "multiply_add_in_registers": "it measures the GPU, and has no output",
    "multiply_bytes": "it measures the GPU, and has no output",
    "read_device_memory": "it measures the GPU, and has no output",
}

_FOLDER = "tests/backends/cuda/"
_in_digests, _in_comparisons = set(), set()


def problems(kernels, in_digests, in_comparisons, not_in_digests=NOT_IN_DIGESTS):
    excused = {name for pattern in not_in_digests for name in fnmatch.filter(kernels, pattern)}
    found = {
        "no pinned digest launched": kernels - in_digests - excused,
        "no comparison with the CPU launched": excused - in_digests - in_comparisons,
        "gpu_kernels() does not find": in_digests - kernels,
        "NOT_IN_DIGESTS has no need of": {
            pattern for pattern in not_in_digests if not fnmatch.filter(kernels - in_digests, pattern)
        },
    }
    return [f"{what}: {' '.join(sorted(names))}" for what, names in found.items() if names]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A report's properties reach the process that xdist's workers report to."""
    from tests.emulator import install
    from tests.support.gpu import has_real_gpu

    if has_real_gpu() or not item.get_closest_marker("gpu"):
        return (yield)
    install().launches.clear()
    result = yield
    item.user_properties.append(("launched", [name.removeprefix("sametoken_") for name in install().launches]))
    return result


def pytest_runtest_logreport(report):
    path = report.nodeid.partition("::")[0]
    if report.when == "call" and report.passed and path.startswith(_FOLDER) and "mutations" not in path:
        launched = _in_digests if path.endswith("test_digests.py") else _in_comparisons
        launched.update(dict(report.user_properties).get("launched", ()))


def pytest_sessionfinish(session):
    from tests.support.all_kernels import gpu_kernels

    if hasattr(session.config, "workerinput"):
        return
    kernels = set(gpu_kernels())
    found = problems(kernels, _in_digests, _in_comparisons)
    summary = f"all {len(kernels)} kernels were launched, {len(_in_digests)} of them for the pinned digests"
    print("", *found or [summary], sep="\n")
    if found:
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
