"""A draft head's weights, which lie in its target's checkpoint."""

from dataclasses import replace

from ..backends.interface import Backend
from ..loader.tensors import StoredTensor, Tensors
from .layers.module import Weight
from .loaded_model import LoadedModel
from .model import Model

MTP_PREFIX = "mtp."


class LoadedHead(LoadedModel):
    """It is loaded and updated after its target, from the same tensors, and borrows the target's embedding.

    It borrows the output layer too, unless it has `bits` and the target's is not quantised.
    Reading that is most of its work.
    """

    def __init__(self, model: Model, tensors: Tensors, target: LoadedModel, bits: int | None) -> None:
        self._target = target
        self._copies_output_layer = bool(bits and not target.has_quantized_head)
        self._borrowed = [model.embed_tokens.weight, *([] if self._copies_output_layer else [model.lm_head.weight])]
        super().__init__(f"the MTP layer of {target.name}", replace(model, tie_word_embeddings=False), tensors, bits)

    def _loads(self, weight: Weight) -> bool:
        return weight not in self._borrowed

    def _renamed(self, tensors: Tensors) -> dict[str, StoredTensor]:
        own, target = {}, self._target
        sources = (self._head.name, self._embedding.name) if target.is_tied else (self._head.name,)
        for name, tensor in tensors.items():
            if name.startswith(MTP_PREFIX):
                own[name.removeprefix(MTP_PREFIX)] = tensor
            elif self._copies_output_layer and target.model.own_name(name) in sources:
                own[self._head.name] = tensor
        return super()._renamed(own)

    def _load(self, tensors: Tensors, backend: Backend) -> None:
        super()._load(tensors, backend)
        self.weights |= {weight: self._target.weights[weight] for weight in self._borrowed}
