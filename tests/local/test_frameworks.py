"""Real programs, which know nothing of muster. Each must show that its ranks were one world."""

import pytest
from programs import assert_one_world

# On CPU, accelerate lets each rank train alone unless it is told otherwise.
ON_CPU = {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.mark.parametrize(
    "script", ["test_script", *(pytest.param(name, marks=pytest.mark.slow) for name in ("test_ops", "test_sync"))]
)
def test_accelerates_own_scripts_pass_as_one_world(desk, script):
    desk.write(
        "site/sitecustomize.py",
        """
        import atexit, sys

        @atexit.register
        def report():
            if module := sys.modules.get("accelerate.state"):
                state = module.PartialState._shared_state
                print("in the end", state["distributed_type"].name, state["process_index"], state["num_processes"])
        """,
    )
    env = ON_CPU | {"PYTHONPATH": str(desk.folder / "site")}
    job = desk.run("torchrun", "--nproc-per-node", 2, "-m", f"accelerate.test_utils.scripts.{script}", env=env)
    assert [line for line in job.lines if "in the end" in line] == [f"in the end MULTI_CPU {n} 2" for n in "01"]


def test_hugging_face_trainer_takes_deepspeeds_local_rank_and_trains_as_one_world(desk):
    desk.write(
        "train.py",
        """
        import json, torch
        from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser
        from transformers import PrinterCallback, Trainer, TrainingArguments

        (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
        model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
        weights = lambda: sum(p.double().sum().item() for p in model.parameters())
        before, samples = weights(), []
        note = lambda _, __, batch: samples.extend(batch["input_ids"][:, 0].tolist())
        model.register_forward_pre_hook(note, with_kwargs=True)
        data = [{"input_ids": torch.full((8,), n), "labels": torch.full((8,), n)} for n in range(16)]
        trainer = Trainer(model, args, train_dataset=data)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        place = {"rank": args.process_index, "world": args.world_size}
        print(json.dumps({**place, "samples": samples, "before": before, "after": weights()}))
        torch.distributed.destroy_process_group()
        """,
    )
    line = "train.py --output_dir out --use_cpu --num_train_epochs 1 --save_strategy no --report_to none"
    job = desk.run("deepspeed", "--num_gpus", 2, *line.split(), "--disable_tqdm=1", env=ON_CPU, timeout=220)
    assert_one_world(job)


def test_fsdp2_shards_a_model_over_one_world(desk):
    desk.write(
        "train.py",
        """
        import json, torch, torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo")
        rank, world = dist.get_rank(), dist.get_world_size()
        model = fully_shard(torch.nn.Linear(4, 8), mesh=init_device_mesh("cpu", (world,)))
        assert model.weight.to_local().shape == (4, 4)
        before = model.weight.full_tensor().tolist()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.full((1, 4), rank + 1.0)).sum().backward()
        assert model.weight.grad.full_tensor().eq(1.5).all()  # the mean of both ranks' inputs
        optimizer.step()
        after = model.weight.full_tensor().tolist()
        print(json.dumps({"rank": rank, "world": world, "samples": [rank], "before": before, "after": after}))
        dist.destroy_process_group()
        """,
    )
    assert_one_world(desk.run("torchrun", "--standalone", "--nproc_per_node=2", "train.py", env=ON_CPU))
