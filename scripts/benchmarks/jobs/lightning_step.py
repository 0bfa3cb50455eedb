"""One step of Lightning's Trainer."""

import os
import time

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(256, 256)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=os.environ["WORLD_SIZE"], max_steps=1, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.rand(256, 256), batch_size=32))
trainer.strategy.barrier()
if "TYPED_AT" in os.environ and trainer.is_global_zero:
    print("seconds", time.time() - float(os.environ["TYPED_AT"]))
