"""Downloads from the Hugging Face hub."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import ModelError


def fetch(repo_id: str, revision: str | None, names: Sequence[str], suffices: Callable[[Path], bool]) -> Path:
    """The cache folder that holds those of the named files that the repository has.

    A cached copy is used without asking the hub, so a model neither changes between runs nor needs the network.
    """
    from huggingface_hub import errors, snapshot_download  # slow to import, and not needed for a folder

    def download(*, local_files_only: bool) -> Path:
        patterns = list(names)
        return Path(
            snapshot_download(repo_id, revision=revision, allow_patterns=patterns, local_files_only=local_files_only)
        )

    with contextlib.suppress(OSError, ValueError):
        if suffices(folder := download(local_files_only=True)):
            return folder
    try:
        return download(local_files_only=False)
    except errors.HFValidationError:
        reason = "there is no such folder, and it is not a hub id like 'owner/name'"
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on the hub and run `hf auth login`"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}"
    except errors.RepositoryNotFoundError:
        reason = "there is no such folder, and no such model on the hub. If it is private, run `hf auth login`"
    except Exception as error:  # the network, the disk, and whichever HTTP client the hub library uses
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        reason = f"it is not a folder or a cached model, and the download failed: {cause}"
    raise ModelError(f"cannot load {repo_id!r}: {reason}")
