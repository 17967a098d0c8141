"""Six steps of Lightning on two CPU ranks, which synchronise ten metrics one by one."""

import lightning
import torch
from torch import nn


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        for number in range(10):
            self.log(f"metric{number}", loss.detach() + number, sync_dist=True, on_step=True, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


quiet = {"logger": False, "enable_model_summary": False, "enable_checkpointing": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=6, **quiet)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(64, 32), batch_size=4))
