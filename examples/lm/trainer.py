"""Wrap the model, and take a step. These are the lines that differ from a dense model's training loop."""

import time
from argparse import Namespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import smartmoe
from lm.model import LanguageModel
from smartmoe.groups import rank_and_size

BALANCE_WEIGHT = 0.01
WARM_UP_STEPS = 30


class Trainer:
    def __init__(self, options: Namespace, device: torch.device) -> None:
        self.options, self.device = options, device
        self.rank, self.ranks = rank_and_size()
        torch.manual_seed(options.seed)  # one seed gives the same dense weights everywhere, and distinct experts
        self.bare = LanguageModel(options, self._expert_group()).to(device)
        self.model = self._wrapped(self.bare)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), options.lr, (0.9, 0.95), fused=True)
        self.scaler = smartmoe.GradScaler(device.type, enabled=options.precision == "float16")

    def _expert_group(self) -> dist.ProcessGroup | None:
        replicas = self.options.replicas
        if self.ranks % replicas:
            raise ValueError(f"--replicas {replicas} does not divide the {self.ranks} ranks")
        if replicas == self.ranks:
            return None
        if replicas == 1:
            return dist.group.WORLD
        shape = replicas, self.ranks // replicas
        return dist.init_device_mesh(self.device.type, shape, mesh_dim_names=("replica", "expert")).get_group("expert")

    def _wrapped(self, model: LanguageModel) -> nn.Module:
        if self.options.wrapper == "grouped" or not dist.is_initialized():
            return smartmoe.DistributedGroupedDataParallel(model)
        if self.options.wrapper == "ddp":
            return nn.parallel.DistributedDataParallel(model)
        from torch.distributed.fsdp import fully_shard

        smartmoe.shard_experts(model)
        mesh = dist.init_device_mesh(self.device.type, (self.ranks,))
        for unit in *model.blocks, model:
            fully_shard(unit, mesh=mesh)
        return model

    def step(self, batch: Tensor, number: int) -> Tensor:
        """Learn from this rank's share of `batch`. The mean of the ranks' results is the loss on all of it."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.options.lr * min(number / WARM_UP_STEPS, (WARM_UP_STEPS / number) ** 0.25)
        self.model.train()

        def micro_step(part: Tensor) -> Tensor:
            loss, share = self.loss(part), len(part) / len(batch)
            self.scaler.scale(share * (loss + BALANCE_WEIGHT * smartmoe.balance_loss(self.model))).backward()
            return share * loss.detach()

        parts = batch.tensor_split(min(self.options.micro_batches, len(batch)))
        losses = smartmoe.interleave(micro_step, parts, self.model)  # was: [micro_step(part) for part in parts]
        if isinstance(self.model, smartmoe.DistributedGroupedDataParallel):
            self.model.allreduce_params()
        self.scaler.unscale_(self.optimizer)
        smartmoe.clip_grad_norm_(self.model, 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return torch.stack(losses).sum()

    def loss(self, batch: Tensor) -> Tensor:
        mine = batch.tensor_split(self.ranks)[self.rank].to(self.device)
        total = F.cross_entropy(self.logits(mine[:, :-1]), mine[:, 1:].flatten(), reduction="sum")
        return total * (self.ranks / batch[:, 1:].numel())  # right for uneven shares too

    def logits(self, text: Tensor) -> Tensor:
        precision = getattr(torch, self.options.precision)
        with torch.autocast(self.device.type, precision, enabled=precision != torch.float32):
            return self.model(text).float()

    def mean(self, value: Tensor) -> float:
        """Over the ranks."""
        if dist.is_initialized():
            dist.all_reduce(value := value.to(self.device, copy=True))
        return value.item() / self.ranks

    def step_seconds(self, batch: Tensor, rounds: int) -> dict[bool, float]:
        """The median time of a step with overlap and without, taken in turns. These steps do train the model."""
        times: dict[bool, list[float]] = {False: [], True: []}
        for _ in range(rounds):
            for overlap, samples in times.items():
                for block in self.bare.blocks:
                    block.moe.settings.overlap = overlap
                self.mean(torch.zeros(()))  # start together
                start = time.perf_counter()
                self.mean(self.step(batch, self.options.steps))  # and wait for the device and the slowest rank
                samples.append(time.perf_counter() - start)
        return {overlap: sorted(samples)[rounds // 2] for overlap, samples in times.items()}
