"""Each architecture at a tiny size, with random weights and a random batch. Nothing is downloaded.

A builder returns the model and its keyword arguments. The model's result has the loss as "loss".
"""

from collections.abc import Callable

import torch
import transformers
from torch import nn
from torch.nn import functional as F

Batch = dict[str, torch.Tensor]
Builder = Callable[[], tuple[nn.Module, Batch]]

BATCH = 2
LENGTH = 16
VOCABULARY = 128
WIDTH = 32
HEADS = 4
LAYERS = 2
CLASSES = 10
IMAGE_SIZE = 32

ENCODER = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
}
DECODER = {**ENCODER, "vocab_size": VOCABULARY, "num_key_value_heads": 2, "use_cache": False}


def text() -> Batch:
    """Tokens that are their own labels. The last row ends in padding."""
    tokens = torch.randint(1, VOCABULARY, (BATCH, LENGTH))
    mask = torch.ones_like(tokens)
    mask[-1, -3:] = 0
    return {
        "input_ids": tokens * mask,
        "attention_mask": mask,
        "labels": tokens.masked_fill(mask == 0, -100),
    }


def images() -> Batch:
    return {
        "pixel_values": torch.randn(BATCH, 3, IMAGE_SIZE, IMAGE_SIZE),
        "labels": torch.randint(CLASSES, (BATCH,)),
    }


def llama() -> tuple[nn.Module, Batch]:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)), text()


def bert() -> tuple[nn.Module, Batch]:
    config = transformers.BertConfig(**ENCODER, vocab_size=VOCABULARY, max_position_embeddings=64)
    return transformers.BertForMaskedLM(config), text()


def vit() -> tuple[nn.Module, Batch]:
    config = transformers.ViTConfig(
        **ENCODER, image_size=IMAGE_SIZE, patch_size=8, num_labels=CLASSES
    )
    return transformers.ViTForImageClassification(config), images()


def moe() -> tuple[nn.Module, Batch]:
    config = transformers.MixtralConfig(
        **DECODER, num_local_experts=4, num_experts_per_tok=2, output_router_logits=True
    )
    return transformers.MixtralForCausalLM(config), text()


def gpt2() -> tuple[nn.Module, Batch]:
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=64,
        n_embd=WIDTH,
        n_layer=LAYERS,
        n_head=HEADS,
        bos_token_id=1,
        eos_token_id=2,
        use_cache=False,
    )
    return transformers.GPT2LMHeadModel(config), text()


def t5() -> tuple[nn.Module, Batch]:
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        d_kv=WIDTH // HEADS,
        d_ff=2 * WIDTH,
        num_layers=LAYERS,
        num_heads=HEADS,
        decoder_start_token_id=0,
        use_cache=False,
    )
    return transformers.T5ForConditionalGeneration(config), text()


def resnet() -> tuple[nn.Module, Batch]:
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    config.num_labels = CLASSES
    return transformers.ResNetForImageClassification(config), images()


def swin() -> tuple[nn.Module, Batch]:
    config = transformers.SwinConfig(
        image_size=IMAGE_SIZE, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4
    )
    config.num_labels = CLASSES
    return transformers.SwinForImageClassification(config), images()


def whisper() -> tuple[nn.Module, Batch]:
    both = {"layers": 1, "attention_heads": HEADS, "ffn_dim": 2 * WIDTH}
    config = transformers.WhisperConfig(
        **{
            f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in both.items()
        },
        vocab_size=VOCABULARY,
        num_mel_bins=8,
        d_model=WIDTH,
        max_source_positions=LENGTH,
        max_target_positions=LENGTH,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        use_cache=False,
    )
    batch = {"input_features": torch.randn(BATCH, 8, 2 * LENGTH), "labels": text()["labels"]}
    return transformers.WhisperForConditionalGeneration(config), batch


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, LAYERS, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor
    ) -> Batch:
        hidden, _ = self.lstm(self.embedding(input_ids))
        return {"loss": F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())}


def lstm() -> tuple[nn.Module, Batch]:
    return Recurrent(), text()


class Translator(nn.Module):
    """PyTorch's own nn.Transformer, whose attention is one function with many calls inside."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, padding_idx=0)
        self.transformer = nn.Transformer(WIDTH, HEADS, LAYERS, LAYERS, 2 * WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor
    ) -> Batch:
        embedded = self.embedding(input_ids)
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=input_ids.device)
        hidden = self.transformer(
            embedded, embedded, tgt_mask=causal, src_key_padding_mask=attention_mask == 0
        )
        return {"loss": F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())}


def transformer() -> tuple[nn.Module, Batch]:
    return Translator(), text()


ARCHITECTURES: dict[str, Builder] = {
    builder.__name__: builder
    for builder in (llama, bert, vit, moe, gpt2, t5, resnet, swin, whisper, lstm, transformer)
}
