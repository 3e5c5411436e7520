"""Ordinary training programs of three libraries, which choose Gloo by themselves on the CPU.

Usage: library_programs.py trainer|accelerate|lightning FOLDER. Rank 0 prints each step's loss.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def report(loss):
    assert dist.get_backend() == "gloo" and dist.get_world_size() == 2
    if dist.get_rank() == 0:
        print(f"loss {float(loss)!r}", flush=True)


def regression():
    inputs = torch.randn(256, 8)
    data = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)), data


def trainer(folder):
    import transformers

    class Report(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs=None, **_):
            if "loss" in logs:
                report(logs["loss"])

    config = transformers.GPT2Config(vocab_size=32, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    texts = (torch.randint(32, (128, 1)) + torch.arange(16)) % 32
    examples = [{"input_ids": text, "labels": text} for text in texts]
    settings = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
    schedule = {"max_steps": 12, "logging_steps": 1, "learning_rate": 3e-3, "save_steps": 12}
    arguments = transformers.TrainingArguments(folder, **settings, **schedule)
    model = transformers.GPT2LMHeadModel(config)
    loop = transformers.Trainer(model, arguments, train_dataset=examples, callbacks=[Report()])
    loop.train()
    report(loop.evaluate(examples[:21])["eval_loss"])


def accelerate(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, data = regression()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    model, optimizer, data = accelerator.prepare(model, optimizer, data)
    for inputs, targets in data:
        optimizer.zero_grad()
        accelerator.backward(loss := nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
        report(accelerator.gather(loss.detach()).mean())
    accelerator.save_state(folder)
    accelerator.end_training()


def lightning(folder):
    sys.modules["mpi4py"] = None  # Lightning would load it, and the tests have it without an MPI.
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            loss = nn.functional.mse_loss(self.network(batch[0]), batch[1])
            self.log("loss", loss, sync_dist=True)
            report(self.all_gather(loss).mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    network, data = regression()
    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, default_root_dir=folder, **settings).fit(Model(network), data)


if __name__ == "__main__":
    torch.manual_seed(0)
    {"trainer": trainer, "accelerate": accelerate, "lightning": lightning}[sys.argv[1]](sys.argv[2])
