"""Trains a tiny model with one framework, and writes this rank's numbers as JSON.

zmqdist run -n 2 frameworks_script.py FRAMEWORK FOLDER
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def rows():
    tokens = torch.randint(32, (16, 6), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in tokens]


def language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2))


def with_accelerate(folder):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), language_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(rows(), batch_size=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    losses = []
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(loss := model(**batch).loss)
        optimizer.step()
        losses += accelerator.gather(loss.detach()).tolist()
    return model, losses


def with_trainer(folder):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=2,
        num_train_epochs=1,
        learning_rate=0.01,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(model := language_model(), arguments, train_dataset=rows())
    return model, [trainer.train().training_loss, trainer.evaluate(rows())["eval_loss"]]


def with_tensor_parallel(folder):
    from transformers import LlamaForCausalLM

    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        language_model().save_pretrained(folder)
    dist.barrier()
    model = LlamaForCausalLM.from_pretrained(folder, tp_plan="auto")
    query = model.model.layers[0].self_attn.q_proj.weight
    assert getattr(query, "to_local", query.clone)().shape == (4, 8), "it has not been split"
    logits = model(torch.stack([row["input_ids"] for row in rows()])).logits
    return model.model.norm, logits.flatten().tolist()


def with_inductor(folder):
    import torch.distributed._functional_collectives as functional

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 2))
    inputs = torch.stack([row["input_ids"] / 32 for row in rows()])[dist.get_rank() :: 2]
    torch.compile(model)(inputs).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

    @torch.compile(fullgraph=True)
    def layer(x):
        dist.all_reduce(y := x.sin())
        return functional.all_gather_single(y * x, 0, dist.group.WORLD).tanh()

    return model, layer(inputs).flatten().tolist()


def with_lightning(folder, backend=None):
    import lightning
    import torchmetrics
    from lightning.pytorch.strategies import DDPStrategy

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(5, 2)
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

        def training_step(self, batch):
            tokens = batch["input_ids"]
            scores, classes = self.layer(tokens[:, 1:] / 32), tokens[:, 0] % 2
            loss = torch.nn.functional.cross_entropy(scores, classes)
            self.accuracy(scores, classes)
            self.log("loss", loss, sync_dist=True, on_epoch=True)
            self.log("accuracy", self.accuracy, on_epoch=True)
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    torch.manual_seed(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy(process_group_backend=backend),
        max_epochs=2,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader(rows(), batch_size=2)
    trainer.fit(model := Classifier(), loader, loader)
    return model, [value.item() for _, value in sorted(trainer.callback_metrics.items())]


def with_lightning_by_name(folder):
    return with_lightning(folder, "zmqdist")


if __name__ == "__main__":
    framework, folder = sys.argv[1:]
    model, numbers = globals()[f"with_{framework}"](folder)
    report = {
        "numbers": numbers,
        "weights": torch.nn.utils.parameters_to_vector(model.parameters()).tolist(),
        "size": dist.get_world_size(),
        "is_ours": repr(dist.group.WORLD).startswith("<zmqdist"),
    }
    Path(folder, f"{os.environ['LOCAL_RANK']}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()
