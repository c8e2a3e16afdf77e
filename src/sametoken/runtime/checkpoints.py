"""The model that a checkpoint describes, and its tensors with any adapter merged in."""

import hashlib
import logging

from ..errors import ModelError
from ..loader import headers
from ..loader.adapter_base import NAME_THE_BASE, open_base
from ..loader.checkpoint import Checkpoint
from ..loader.config import Config
from ..loader.tensors import Tensors
from ..models import lora, lora_vocabulary
from ..models.families import build_model
from ..models.lora_config import check_stored_adapter
from ..models.lora_tensors import PeftTensors
from ..models.model import Model, without_wrapped_copies

_WITHOUT_ADAPTER = "To run the weights as they are, pass embedded_adapter=False"

_log = logging.getLogger("sametoken")


def model_of(checkpoint: Checkpoint) -> Model:
    """Builds a target or a draft model. It reads no weights."""
    adapter = checkpoint.adapter_config
    return _adapted_model(checkpoint, adapter) if adapter else build_model(checkpoint.config)


def _adapted_model(checkpoint: Checkpoint, adapter: Config) -> Model:
    """The base's, with the vocabulary that the adapter's tensors have. The checkpoint's config follows."""
    try:
        check_stored_adapter(adapter)
    except ModelError as error:
        raise ModelError(f"{error}. {_WITHOUT_ADAPTER}" if checkpoint.may_be_merged else str(error)) from None
    base = checkpoint.base or checkpoint
    try:
        model = build_model(checkpoint.config)
        if checkpoint.quantized_types:
            raise ModelError(f"{already_quantized(base)}, and an adapter is merged only into 16-bit or 32-bit weights")
    except ModelError as error:
        advice = NAME_THE_BASE if checkpoint.base else f"{NAME_THE_BASE}. {_WITHOUT_ADAPTER}"
        raise ModelError(f"{checkpoint.name} is an adapter over {base.name}: {error}. {advice}") from None
    try:
        tensors = PeftTensors.of(checkpoint.open_adapter())
    except headers.NoHeadersError:  # `tensors_of` meets it again
        return model
    if (size := lora_vocabulary.vocab_size(model, tensors, adapter)) == model.vocab_size:
        return model
    checkpoint.config = lora_vocabulary.with_vocab_size(checkpoint.config, size, tensors)
    try:
        return build_model(checkpoint.config)
    except ModelError as error:
        raise ModelError(f"{checkpoint.name} resizes the vocabulary, but does not hold every table: {error}") from None


def already_quantized(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.name} is already quantised ({', '.join(checkpoint.quantized_types)})"


def tensors_of(checkpoint: Checkpoint, model: Model) -> Tensors:
    if not (config := checkpoint.adapter_config):
        return without_wrapped_copies(checkpoint.open_tensors())
    adapter, tensors = checkpoint.open_adapter(), without_wrapped_copies(checkpoint.open_tensors())
    must_compare = checkpoint.may_be_merged and not headers.skips("whether the weights hold their adapter already")
    if must_compare and _holds_adapter(checkpoint, model, tensors, adapter, config):
        _log.info("sametoken: the weights of %s hold its adapter already", checkpoint.name)
        checkpoint.adapter_config = None  # they are no base for that adapter's next steps
        return tensors
    return lora.over_base(model, tensors, adapter, config)


def note_adapter_digest(checkpoint: Checkpoint) -> None:
    """For the manifest, and before a trainer can save its next step over the file."""
    if checkpoint.adapter_config:
        with checkpoint.adapter_file().open("rb") as file:
            checkpoint.adapter_digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def _holds_adapter(checkpoint: Checkpoint, model: Model, tensors: Tensors, adapter: Tensors, config: Config) -> bool:
    """Whether the weights that an adapter lies beside are the merged ones, and not its base's."""
    unknown = f"cannot tell whether the weights of {checkpoint.name} hold the adapter that lies beside them"
    advice = f"If they do not, pass base_model={checkpoint.name!r}. {_WITHOUT_ADAPTER}"

    def base_tensors() -> Tensors:
        try:
            return open_base(checkpoint, config).open_tensors()
        except ModelError as error:
            raise ModelError(f"{unknown}, without its base ({error}). {advice}") from None

    if (verdict := lora.is_merged_into(model, tensors, adapter, config, base_tensors)) is None:
        raise ModelError(f"{unknown}, since they differ from its base in other ways too. {advice}")
    return verdict
