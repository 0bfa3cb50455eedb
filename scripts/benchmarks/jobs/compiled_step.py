import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
loss = torch.compile(model)(torch.rand(32, 64)).square().mean()
loss.backward()
optimizer.step()
print("loss", loss.item().hex(), "gradient", model[0].weight.grad.sum().item().hex())
dist.destroy_process_group()
