"""Real programs, which know nothing of muster, over several hosts."""

from programs import assert_one_world


def test_lightning_trains_as_one_world_over_two_hosts(desk, cluster):
    desk.write(
        "train.py",
        """
        import json, lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.samples = torch.nn.Linear(1, 1), []

            def training_step(self, batch):
                self.samples += batch.flatten().tolist()
                return self.layer(batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.001)

        model = Model()
        before = model.layer.weight.item()
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", num_nodes=2, max_epochs=1, **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(torch.arange(8.0)[:, None], batch_size=2))
        place = {"rank": trainer.global_rank, "world": trainer.world_size}
        print(json.dumps({**place, "samples": model.samples, "before": before, "after": model.layer.weight.item()}))
        """,
    )
    assert_one_world(desk.run("torchrun", "--hosts", "node[1-2]", "train.py", on=cluster["node1"], timeout=220))
