"""The Hugging Face hub and its local cache. Its library is slow to import, and a folder needs none of it."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import ModelError


def find_cached(repo_id: str, revision: str | None, names: Sequence[str]) -> Path | None:
    """The cache's folder for the model, if the named files that it has are there. The hub is not asked."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo_id, revision=revision, allow_patterns=list(names), local_files_only=True))
    except (OSError, ValueError):
        return None


def download(repo_id: str, revision: str | None, names: Sequence[str]) -> Path:
    """Fetch those of the named files that the repository has, with a progress bar, and return their folder."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repo_id, revision=revision, allow_patterns=list(names)))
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
