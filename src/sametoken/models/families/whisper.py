"""Whisper: a decoder with cross-attention, behind an encoder of log-mel frames. Keys have no bias."""

from dataclasses import dataclass, replace

from ...backends.graph import Tracer
from ...backends.ops import Tensor
from ...loader.config import Config
from ..config import ModelConfig
from ..layers import Attention, Conv1d, CrossAttention, Embedding, EncoderAttention, Layer, Linear, Norm
from ..model import Encoder, Model
from . import bart, gpt2


@dataclass(frozen=True, kw_only=True)
class WhisperEncoder(Encoder):
    modality = "audio"

    conv1: Conv1d
    conv2: Conv1d  # of stride 2, so each row stands for two frames
    embed_positions: Embedding
    layers: tuple[Layer, ...]
    norm: Norm

    @property
    def input_shape(self) -> tuple[int, int]:
        return 2 * self.embed_positions.num_embeddings, self.conv1.in_channels

    @property
    def input_description(self) -> str:
        num_frames, num_mel_bins = self.input_shape
        return f"{num_mel_bins} mel bands in {num_frames} frames"

    def with_one_layer(self) -> "WhisperEncoder":
        return replace(self, layers=self.layers[:1])

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        for convolution in (self.conv1, self.conv2):
            x = graph.activate(convolution.forward(graph, x), "gelu")
        x = graph.add(x, self.embed_positions.forward(graph))
        for layer in self.layers:
            x = layer.forward(graph, x)
        return self.norm.forward(graph, x)


def build(config: Config) -> Model:
    cfg = bart.read_config(config, "decoder", config.size("max_target_positions", 448))
    encoder_cfg = bart.read_config(config, "encoder", config.size("max_source_positions", 1500))
    layers = []
    for name in (f"decoder.layers.{index}" for index in range(cfg.num_hidden_layers)):
        cross = CrossAttention.like(
            _attention(cfg, f"{name}.encoder_attn"), encoder_cfg.max_position_embeddings, is_ragged=False
        )
        layers.append(bart.layer(cfg, name, _attention(cfg, f"{name}.self_attn"), cross))
    return Model(
        embed_tokens=Embedding("decoder.embed_tokens", cfg.vocab_size, cfg.hidden_size),
        lm_head=Linear.head("proj_out", cfg.vocab_size, cfg.hidden_size),
        embed_positions=Embedding(
            "decoder.embed_positions", cfg.max_position_embeddings, cfg.hidden_size, index="positions"
        ),
        layers=tuple(layers),
        norm=gpt2.norm(cfg, "decoder.layer_norm"),
        encoder=_encoder(encoder_cfg, config.size("num_mel_bins", 80)),
        base_model_prefix="model.",
        max_position_embeddings=cfg.max_position_embeddings,
        tie_word_embeddings=cfg.tie_word_embeddings,
        draft_bits=8,
    )


def _encoder(cfg: ModelConfig, num_mel_bins: int) -> WhisperEncoder:
    layers, size = [], cfg.hidden_size
    for name in (f"encoder.layers.{index}" for index in range(cfg.num_hidden_layers)):
        layers.append(bart.layer(cfg, name, EncoderAttention.like(_attention(cfg, f"{name}.self_attn"))))
    return WhisperEncoder(
        conv1=Conv1d("encoder.conv1", num_mel_bins, size),
        conv2=Conv1d("encoder.conv2", size, size, stride=2),
        embed_positions=Embedding("encoder.embed_positions", cfg.max_position_embeddings, size, index="all"),
        layers=tuple(layers),
        norm=gpt2.norm(cfg, "encoder.layer_norm"),
    )


def _attention(cfg: ModelConfig, name: str) -> Attention:
    attention = gpt2.attention(cfg, name, gpt2.QKV, "out_proj")
    return replace(attention, qkv_proj=replace(attention.qkv_proj, unbiased=(f"{name}.k_proj",)))
