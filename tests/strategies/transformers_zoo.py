"""Tiny transformers of many makes, as LightningModules with ``loss(batch)``. They use none of the package's code."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.strategies import modules as m

SIZES = {"hidden_size": 16, "intermediate_size": 40, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 50}


class Text(m.Base):
    """Its last batch has three samples."""

    rows, length = 19, 6

    def dataset(self):
        ids = m.labels(self.rows * self.length, 50).view(self.rows, -1)
        return TensorDataset(ids, torch.arange(self.length) < 3 + m.labels(self.rows, self.length)[:, None])

    def loss(self, batch):
        ids, mask = batch
        return self.net(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100)).loss

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=self.lr, momentum=0.5)


class Llama(Text):
    options = {"num_key_value_heads": 2, "tie_word_embeddings": True}  # noqa: RUF012

    def build(self):
        return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | self.options))


class EagerLlama(Llama):
    options = {"num_key_value_heads": 2, "attn_implementation": "eager", "vocab_size": 51}  # noqa: RUF012


class Qwen(Text):
    """It has norms inside attention."""

    def build(self):
        return hf.Qwen3ForCausalLM(hf.Qwen3Config(**SIZES, num_key_value_heads=2, head_dim=8))


class Gemma(Text):
    """It has one head of keys and values."""

    def build(self):
        return hf.Gemma2ForCausalLM(hf.Gemma2Config(**SIZES, num_key_value_heads=1, head_dim=4))


class GPT2(Text):
    def build(self):
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=51, n_positions=8, n_embd=16, n_layer=2, n_head=4, **rates))


class Bert(Text):
    def build(self):
        return hf.BertForMaskedLM(hf.BertConfig(**SIZES, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))


class T5(Text):
    lr = 0.02

    def build(self):
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_heads": 4, "num_layers": 3, "vocab_size": 50}
        return hf.T5ForConditionalGeneration(hf.T5Config(dropout_rate=0.0, decoder_start_token_id=0, **sizes))


class Lora(Llama):
    def build(self):
        from peft import LoraConfig, get_peft_model

        return get_peft_model(super().build(), LoraConfig(r=2, lora_alpha=64, target_modules="all-linear"))


class ViT(m.Base):
    def build(self):
        return hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=8, patch_size=4, num_labels=3))

    def dataset(self):
        return TensorDataset(m.draw(self.rows, 3, 8, 8), m.labels(self.rows))

    def forward(self, images):
        return self.net(images).logits


class FusedBlock(nn.Module):
    """With a fixed number of heads, a fused ``qkv`` and a fused gate."""

    def __init__(self):
        super().__init__()
        self.norm, self.query_norm = nn.LayerNorm(16), nn.LayerNorm(4)
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.gated, self.down = nn.Linear(16, 64), nn.Linear(32, 16)

    def heads(self, x):
        return (part.view(len(x), -1, 4, 4).transpose(1, 2) for part in self.qkv(x).split(16, dim=2))

    def forward(self, x):
        q, k, v = self.heads(self.norm(x))
        mixed = (self.query_norm(q) @ k.transpose(-2, -1) / 2).softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        gate, value = self.gated(self.norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class PackedBlock(FusedBlock):
    """It unpacks its heads as timm does."""

    def heads(self, x):
        return self.qkv(x).reshape(*x.shape[:2], 3, 4, 4).permute(2, 0, 3, 1, 4).unbind(0)


class Fused(m.Base):
    block, lr = FusedBlock, 0.02

    def build(self):
        return nn.Sequential(nn.Linear(6, 16), self.block(), self.block(), nn.Flatten(), nn.Linear(64, 3))

    def dataset(self):
        return TensorDataset(m.draw(self.rows, 4, 6), m.labels(self.rows))


class Packed(Fused):
    block = PackedBlock


class Encoder(Fused):
    def block(self):
        return nn.TransformerEncoderLayer(16, 4, 32, dropout=0.0, batch_first=True)


class Long(Llama):
    """Twenty steps in five epochs."""

    rows, options = 27, Llama.options | {"num_hidden_layers": 4}

    def loader(self):
        return DataLoader(self.dataset(), batch_size=8)
