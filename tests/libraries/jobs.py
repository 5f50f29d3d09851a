"""Other people's libraries, used as their docs say. Nothing here knows of this package.

A job takes the Trainer's options, trains, saves, reloads and predicts. It returns the weights and the predictions.
Dropout and shuffling are off, since they draw other numbers in each layout.
"""

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

JOBS = {}


def job(*packages):
    def register(function):
        JOBS[function.__name__] = function, packages
        return function

    return register


class Module(L.LightningModule):
    """For a library that brings networks and losses, and leaves the module to its user."""

    def __init__(self, net, loss, call=lambda net, batch: net(batch[0]), optimizer=None):
        super().__init__()
        self.net, self.loss, self.call = net, loss, call
        self.optimizer = optimizer or (
            lambda net: torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 0.02)
        )

    def training_step(self, batch, batch_idx):
        return self.loss(self.call(self.net, batch), batch)

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(self.call(self.net, batch), batch), batch_size=1)

    def predict_step(self, batch, batch_idx):
        return self.call(self.net, batch)

    def configure_optimizers(self):
        return self.optimizer(self.net)


def train_resume_predict(build, loader, options):
    trainer = L.Trainer(max_epochs=1, **options)
    trainer.fit(build(), loader, loader)
    trainer.save_checkpoint("first.ckpt")
    trainer = L.Trainer(max_epochs=2, **options)
    trainer.fit(build(), loader, loader, ckpt_path="first.ckpt", weights_only=False)
    trainer.save_checkpoint("second.ckpt")
    module = build()
    predictions = L.Trainer(**options).predict(module, loader, ckpt_path="second.ckpt", weights_only=False)
    return module.state_dict(), torch.cat(predictions)


def batches(*tensors):
    return DataLoader(TensorDataset(*tensors), 8)


def masks():
    images = torch.randn(14, 3, 32, 32)
    return batches(images, (images[:, :1] > 0).float())


def mlp():
    return nn.Sequential(nn.Linear(16, 320), nn.Tanh(), nn.Linear(320, 320), nn.Tanh(), nn.Linear(320, 4))


def points():
    x = torch.randn(21, 16)
    return batches(x, x[:, :4].argmax(1))


def cross_entropy(output, batch):
    return F.cross_entropy(output, batch[1])


@job("pytorch_forecasting")
def pytorch_forecasting(options):
    import pandas as pd
    from pytorch_forecasting import QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet

    steps = np.tile(np.arange(24), 2)
    table = pd.DataFrame({"time": steps, "series": np.repeat(["a", "b"], 24), "value": np.sin(np.arange(48) / 3)})
    lengths = {"max_encoder_length": 6, "max_prediction_length": 2}
    data = TimeSeriesDataSet(table, "time", "value", ["series"], time_varying_unknown_reals=["value"], **lengths)
    loader = data.to_dataloader(train=False, batch_size=12)
    model = TemporalFusionTransformer.from_dataset(
        data, hidden_size=8, dropout=0.0, loss=QuantileLoss(), optimizer="sgd", learning_rate=0.02
    )
    trainer = L.Trainer(max_epochs=2, gradient_clip_val=0.1, **options)
    trainer.fit(model, loader, loader)
    trainer.save_checkpoint("model.ckpt")
    model = TemporalFusionTransformer.load_from_checkpoint("model.ckpt", weights_only=False)
    return model.state_dict(), model.predict(loader, trainer_kwargs=dict(options))


@job("darts")
def darts(options):
    from darts import TimeSeries
    from darts.models import NBEATSModel

    series = [TimeSeries.from_values(np.sin(np.arange(40) / period).astype("float32")) for period in (2, 3, 5)]
    sizes = {"num_stacks": 2, "layer_widths": 320, "num_layers": 2, "batch_size": 32, "n_epochs": 2}
    optimizer = {"optimizer_cls": torch.optim.SGD, "optimizer_kwargs": {"lr": 0.02}}
    model = NBEATSModel(8, 2, random_state=0, pl_trainer_kwargs=options, **sizes, **optimizer)
    model.fit(series, val_series=series, dataloader_kwargs={"shuffle": False})
    model.save("model.pt")
    model = NBEATSModel.load("model.pt", options, trusted=True)
    return model.model.state_dict(), torch.tensor(np.stack([one.values() for one in model.predict(5, series)]))


@job("lightly")
def lightly(options):
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead

    def build():
        net = nn.Sequential(mlp(), SimCLRProjectionHead(4, 64, 16))
        loss = NTXentLoss(gather_distributed=False)
        return Module(net, lambda z, _: loss(*z.unbind(1)), lambda net, views: torch.stack(list(map(net, views)), 1))

    x = torch.randn(22, 16)
    return train_resume_predict(build, batches(x, x + 0.3 * torch.randn_like(x)), options)


@job("monai")
def monai(options):
    from monai.data import DataLoader, Dataset
    from monai.losses import DiceLoss
    from monai.networks.nets import UNet
    from monai.transforms import Compose, EnsureTyped, ScaleIntensityd

    def build():
        net, loss = UNet(2, 3, 1, (16, 64, 128), (2, 2), num_res_units=1), DiceLoss(sigmoid=True, batch=True)
        return Module(net, lambda output, batch: loss(output, batch["label"]), lambda net, batch: net(batch["image"]))

    samples = [{"image": image, "label": label} for image, label in masks().dataset]
    data = Dataset(samples, Compose([EnsureTyped(["image", "label"]), ScaleIntensityd("image")]))
    weights, predictions = train_resume_predict(build, DataLoader(data, batch_size=8), options)
    return weights, predictions.as_subclass(torch.Tensor)


@job("torch_geometric")
def torch_geometric(options):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GIN, global_mean_pool

    def call(net, graphs):
        return global_mean_pool(net(graphs.x, graphs.edge_index), graphs.batch)

    def build():
        return Module(GIN(4, 320, 3, 2), lambda output, graphs: F.cross_entropy(output, graphs.y), call)

    graphs = [Data(torch.randn(n, 4), torch.randint(n, (2, 2 * n)), y=torch.tensor([n % 2])) for n in range(3, 24)]
    return train_resume_predict(build, DataLoader(graphs, 8), options)


@job("segmentation_models_pytorch")
def segmentation_models_pytorch(options):
    import segmentation_models_pytorch as smp

    def build():
        net = smp.Unet("resnet18", 3, None, decoder_channels=(32, 16, 8)).double()
        loss = smp.losses.DiceLoss("binary")
        return Module(net, lambda output, batch: loss(output, batch[1]), lambda net, batch: net(batch[0].double()))

    return train_resume_predict(build, masks(), options)


@job("pytorch_metric_learning")
def pytorch_metric_learning(options):
    from pytorch_metric_learning import losses, miners

    miner, loss = miners.MultiSimilarityMiner(), losses.MultiSimilarityLoss()
    return train_resume_predict(
        lambda: Module(mlp(), lambda z, batch: loss(z, batch[1], miner(z, batch[1]))), points(), options
    )


@job("diffusers")
def diffusers(options):
    from diffusers import DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    schedule, images = DDPMScheduler(), torch.randn(14, 3, 8, 8)

    def call(net, batch):
        return net(schedule.add_noise(*batch), batch[2]).sample

    def build():
        net = UNet2DModel(8, block_out_channels=(32, 64), layers_per_block=1, **blocks)
        return Module(net, lambda output, batch: F.mse_loss(output, batch[1]), call)

    return train_resume_predict(build, batches(images, torch.randn_like(images), torch.randint(1000, (14,))), options)


@job("loralib")
def loralib(options):
    import loralib

    def build():
        net = mlp()
        net[2], net[4] = loralib.Linear(320, 320, r=4), loralib.Linear(320, 4, r=2)
        loralib.mark_only_lora_as_trainable(net)
        return Unmerging(net, cross_entropy)

    class Unmerging(Module):
        def on_train_epoch_start(self):
            self.train()  # After a validation Lightning resets the flags without calling it.

    return train_resume_predict(build, points(), options)


@job("peft")
def peft_on_experts(options):
    from peft import LoraConfig, get_peft_model
    from transformers import MixtralConfig, MixtralForCausalLM

    def build():
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 4}
        net = MixtralForCausalLM(MixtralConfig(vocab_size=50, num_hidden_layers=2, num_local_experts=4, **sizes))
        return Module(
            get_peft_model(net, LoraConfig(target_modules="all-linear", init_lora_weights=False)),
            lambda logits, batch: F.cross_entropy(logits.flatten(0, 1), batch[0].roll(-1, 1).flatten()),
            lambda net, batch: net(input_ids=batch[0]).logits,
        )

    return train_resume_predict(build, batches(torch.randint(50, (14, 6))), options)


def with_optimizer(optimizer, options, kind=Module):
    return train_resume_predict(lambda: kind(mlp(), cross_entropy, optimizer=optimizer), points(), options)


@job("prodigyopt")
def prodigy(options):
    from prodigyopt import Prodigy

    return with_optimizer(lambda net: Prodigy(net.parameters(), d0=1e-4, eps=1e-3), options)


@job("schedulefree")
def schedule_free(options):
    from schedulefree import AdamWScheduleFree

    class Switching(Module):
        def on_train_batch_start(self, *args):
            self.optimizers(use_pl_optimizer=False).train()

        def on_validation_start(self):
            self.optimizers(use_pl_optimizer=False).eval()

    return with_optimizer(lambda net: AdamWScheduleFree(net.parameters(), eps=1e-3), options, Switching)


@job("galore_torch")
def galore(options):
    from galore_torch import GaLoreAdamW

    def optimizer(net):
        projected = {"params": [net[0].weight, net[2].weight], "rank": 2, "update_proj_gap": 50, "scale": 1.0}
        others = [p for name, p in net.named_parameters() if name not in ("0.weight", "2.weight")]
        groups = [projected | {"proj_type": "std"}, {"params": others}]
        return GaLoreAdamW(groups, eps=1e-3, no_deprecation_warning=True)

    return with_optimizer(optimizer, options)
