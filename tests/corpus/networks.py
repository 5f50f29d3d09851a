"""Networks in the style of timm, MONAI and Hugging Face, and recurrent ones."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.data import DataLoader

from tests.corpus.case import WIDTH, Case, Evaluated, Validated, batches, draw, expect, mlp, points


def tokens(rows=13, length=6):
    return torch.randint(3, 50, (rows, length), generator=torch.Generator().manual_seed(1))


def transformer(name, head, **options):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 96, "intermediate_size": 400, "num_hidden_layers": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, num_attention_heads=2, **options)
    return getattr(transformers, f"{name}{head}")(config)


@expect(core=True)
class ConvNeXtBlock(Case):
    """With layer scale and channels-last weights."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.LayerNorm(16)
            self.mlp, self.gamma = mlp(16, 16), nn.Parameter(torch.full((16,), 0.5))

        def forward(self, x):
            return x + (self.mlp(self.norm(self.conv(x).permute(0, 2, 3, 1))) * self.gamma).permute(0, 3, 1, 2)

    def build(self):
        layers = [nn.Conv2d(1, 16, 2, 2), self.Block(), self.Block(), nn.Flatten(), nn.Linear(64, 4)]
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.net(x.view(-1, 1, 4, 4))


@expect(core=True)
class UNet(Case):
    """With dictionary batches, a skip connection and deep supervision, as MONAI's DynUNet."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.Sequential(nn.Conv2d(1, 112, 3, padding=1), nn.GroupNorm(4, 112), nn.Tanh())
            self.bottom = nn.Conv2d(112, 112, 3, stride=2, padding=1)
            self.up, self.out, self.deep = nn.ConvTranspose2d(112, 8, 2, 2), nn.Conv2d(120, 2, 1), nn.Conv2d(112, 2, 1)

        def forward(self, image):
            skip = self.down(image)
            low = self.bottom(skip)
            return [self.out(torch.cat([self.up(low), skip], 1)), self.deep(low)]

    def build(self):
        return self.Net()

    def train_dataloader(self):
        return DataLoader([{"image": x, "label": (x[0] > 0).long(), "file": "a.nii"} for x in draw(13, 1, 4, 4)], 8)

    def loss(self, batch):
        full, coarse = self(batch["image"])
        return 0.1 * (F.cross_entropy(full, batch["label"]) + F.cross_entropy(coarse, batch["label"][:, ::2, ::2]))


@expect(shares="")
class BatchNorm(Case):
    def build(self):
        return nn.Sequential(nn.BatchNorm1d(16), *mlp())

    def train_dataloader(self):
        return batches(*points(32))


@expect(shares="")
class BatchNormShortBatch(BatchNorm):
    def train_dataloader(self):
        return batches(*points(28))


@expect(core=True)
class FrozenBackbone(Validated):
    """Transfer learning, with BatchNorm in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.BatchNorm1d(16), *mlp(16, 16)).eval().requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            features = self.backbone(x)
        return self.net(features)


@expect(core=True)
class LowRankAdapter(Case):
    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base = base.requires_grad_(False)
            self.a, self.b = nn.Parameter(draw(WIDTH, 2) / 9), nn.Parameter(torch.zeros(2, WIDTH))

        def forward(self, x):
            return self.base(x) + x @ self.a @ self.b

    def build(self):
        net = mlp()
        net[2] = self.Adapted(net[2])
        return net


@expect(core=True)
class ClassToken(Validated):
    """A vision transformer's learned token and positions, around torch's own encoder layers."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches, self.token = nn.Linear(4, 64), nn.Parameter(torch.zeros(1, 1, 64))
            self.positions = nn.Parameter(draw(1, 5, 64) / 9)
            layer = nn.TransformerEncoderLayer(64, 2, 768, dropout=0, activation="gelu", batch_first=True)
            self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(64, 4)

        def forward(self, x):
            x = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x.view(-1, 4, 4))], 1)
            return self.head(self.encoder(x + self.positions)[:, 0]) / 4

    def build(self):
        return self.Net()


@expect(core=True)
class Recurrent(Validated):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru = nn.LSTM(4, 160, batch_first=True), nn.GRU(160, 16, batch_first=True)
            self.head = nn.Linear(16, 4)

        def forward(self, x):
            self.lstm.flatten_parameters()
            return self.head(self.gru(self.lstm(x.view(-1, 4, 4))[0])[0][:, -1] * 9)

    def build(self):
        return self.Net()


class PackedSequence(Case):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 16)

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x.view(-1, 4, 4), [3] * len(x), batch_first=True)
        return self.net(self.rnn(packed)[1][0][-1])


class CarriedState(Case):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.GRUCell(16, 16), None

    def train_dataloader(self):
        return batches(*points(32))

    def forward(self, x):
        hidden = self.cell(x, self.hidden)
        self.hidden = hidden.detach()
        return self.net(hidden)


class TimeFirst(Case):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(50, 16), nn.GRU(16, 16)

    def train_dataloader(self):
        return DataLoader(list(tokens(16, 8)), 8, collate_fn=nn.utils.rnn.pad_sequence)

    def loss(self, batch):
        return F.cross_entropy(self(self.rnn(self.embedding(batch))[0]).flatten(0, 1), batch.flatten() % 4)


class Experts(Case):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

        def forward(self, hidden, choice):
            output = torch.zeros_like(hidden)
            for index in choice.unique().tolist():
                output[choice == index] = self.experts[index](hidden[choice == index])
            return output

    def __init__(self):
        super().__init__()
        self.mixture, self.head = self.Mixture(), nn.Linear(WIDTH, 4)

    def build(self):
        return nn.Linear(16, WIDTH)

    def train_dataloader(self):
        return batches(*points(12), size=4)

    def forward(self, x):
        return self.head(self.mixture(self.net(x), x[:, 4:8].argmax(1)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


class ReentrantCheckpoint(Case):
    reentrant = True

    def forward(self, x):
        x = self.net[0](x)
        for layer in self.net[1:]:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


class OwnCheckpoint(ReentrantCheckpoint):
    reentrant = False


class CheckpointsPartsOfAUnit(Case):
    strategy_options = {"fsdp": {"layer_classes": ["Sequential"]}}

    def forward(self, x):
        return checkpoint_sequential(self.net, 2, x, use_reentrant=False)


class ComplexActivations(Case):
    strategy_options = {"pipeline": {"split_at": ["net.1"]}}

    class Spectrum(nn.Linear):
        def forward(self, x):
            return torch.fft.fft(super().forward(x), norm="ortho")

    class Magnitude(nn.Linear):
        def forward(self, x):
            return super().forward(x.abs())

    def build(self):
        return nn.Sequential(self.Spectrum(16, WIDTH), self.Magnitude(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 4))


@expect(core=True)
class AsksForDevice(Case):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", draw(16), persistent=False)

    def on_fit_start(self):
        self.scale = torch.ones(4, device=self.device)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] - self.mean, batch[1]

    def forward(self, x):
        return self.net(x + torch.ones(16, device=next(self.parameters()).device)) * self.scale


class SummarisedWithExample(Case):
    trainer_options = {"enable_model_summary": True}

    def __init__(self):
        super().__init__()
        self.example_input_array = torch.zeros(2, 16)


class DoublePrecision(Validated):
    trainer_options = {"precision": "64-true"}


class Llama(Case):
    def build(self):
        return transformer("Llama", "ForCausalLM", tie_word_embeddings=True)

    def train_dataloader(self):
        return DataLoader(tokens(), 8)

    def loss(self, batch):
        return self.net(input_ids=batch, labels=batch).loss


class PaddedLlama(Llama):
    def loss(self, batch):
        real = torch.arange(6) <= 1 + batch[:, :1] % 5
        return self.net(input_ids=batch, attention_mask=real, labels=batch.masked_fill(~real, -100)).loss


class CheckpointedLlama(Llama):
    def __init__(self):
        super().__init__()
        self.net.gradient_checkpointing_enable()


@expect(refused={"fsdp pipeline": "whole_model"})
class SavesPretrained(Llama):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.net.save_pretrained("saved")

    def run(self, trainer):
        from safetensors.torch import load_file

        trainer.fit(self)
        return trainer.strategy.broadcast(load_file("saved/model.safetensors") if trainer.is_global_zero else None)


class SavesPretrainedAfterFit(SavesPretrained):
    def on_train_epoch_end(self):
        pass

    def on_fit_end(self):
        super().on_train_epoch_end()


class Generates(Evaluated):
    def build(self):
        return transformer("Llama", "ForCausalLM")

    def val_dataloader(self):
        return DataLoader(tokens(5), 4)

    def validation_step(self, batch, batch_idx):
        generated = self.net.generate(batch, min_new_tokens=2, max_new_tokens=2, do_sample=False, pad_token_id=0)
        self.log("token", generated[:, -1].float().mean())


class BertClassifier(Case):
    """As Lightning's GLUE tutorial."""

    def build(self):
        return transformer("Bert", "ForSequenceClassification", hidden_dropout_prob=0, attention_probs_dropout_prob=0)

    def train_dataloader(self):
        rows = [
            {"input_ids": ids, "attention_mask": torch.arange(6) <= ids[0] % 6, "labels": ids[0] % 2}
            for ids in tokens()
        ]
        return DataLoader(rows, 8)

    def loss(self, batch):
        return self.net(**batch)[0]


@expect(shares="pipeline")
class Mixtral(Llama):
    def build(self):
        options = {"num_key_value_heads": 2, "num_local_experts": 3, "router_aux_loss_coef": 1.0}
        return transformer("Mixtral", "ForCausalLM", output_router_logits=True, **options)


class SynchronisedBatchNorm(Case):
    """Its batches have uneven shares, and a share of one sample."""

    trainer_options = {"sync_batchnorm": True}

    def build(self):
        return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16, eps=0.1), *mlp())

    def train_dataloader(self):
        return batches(*points(18), size=15)


class CheckpointedBatchNorm(SynchronisedBatchNorm):
    def forward(self, x):
        return checkpoint(self.net, x, use_reentrant=False)


class SmallExperts(Experts):
    """They are too small for units of their own."""

    strategy_options = {"fsdp": {"min_params": 10**7}}


class ReturnsDistribution(Case):
    class Policy(nn.Linear):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1.0)

    def build(self):
        return nn.Sequential(*mlp(16, 8), self.Policy(8, 4))

    def loss(self, batch):
        return -self(batch[0]).log_prob(batch[0][:, :4]).mean()
