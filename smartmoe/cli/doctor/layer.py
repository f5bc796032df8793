"""A small layer on all ranks, against the per-token loop on the CPU."""

from collections.abc import Iterator
from operator import attrgetter

import torch
from torch import Tensor, nn

from smartmoe.cli.doctor.finding import Finding, Level
from smartmoe.experts.mlp import StackedMLP
from smartmoe.experts.reference import per_token
from smartmoe.groups import rank_and_size
from smartmoe.routed import RoutedExperts

TOKENS, FEW_TOKENS, WIDTH, HIDDEN, LOCAL, TOP_K = 48, 3, 32, 64, 3, 2
SCHEDULES: dict[str, dict] = {"pipelined": {"chunks": 2}, "blocking": {"overlap": False}}
TOLERANCE = 5e-3  # TF32 passes; one lost or misplaced row does not
MATRICES = {"htoh4": 0, "h4toh": 2}  # and their places in a reference expert


class Trial:
    """Every rank makes up the same experts and tokens, and keeps its share."""

    def __init__(self) -> None:
        self.rank, self.ranks = rank_and_size()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.experts = [
                nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
                for _ in range(self.ranks * LOCAL)
            ]
            self.x, self.upstream = torch.randn(2, self.ranks, TOKENS, WIDTH)
            self.scores, self.ids = torch.rand(self.ranks, TOKENS, len(self.experts)).topk(TOP_K)
        self.own = self.experts[self.rank * LOCAL :][:LOCAL]

    def _inputs(self, rank: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        x, ids, scores = (each[rank].to(device, copy=True) for each in (self.x, self.ids, self.scores))
        return x.requires_grad_(), ids, scores.requires_grad_()

    def _stacked(self, grads: bool) -> dict[str, Tensor]:
        """This rank's reference weights, or their gradients, under the names of a `StackedMLP`."""
        read = attrgetter("grad" if grads else "data")
        return {
            f"{matrix}.{part}": torch.stack([read(getattr(expert[place], part)) for expert in self.own])
            for matrix, place in MATRICES.items()
            for part in ("weight", "bias")
        }

    def expected(self) -> dict[str, Tensor]:
        results = {}
        for rank in range(self.ranks):
            x, ids, scores = self._inputs(rank, torch.device("cpu"))
            if rank != self.rank:  # of the others' tokens, only those for this rank's experts matter here
                ids = ids.where(ids // LOCAL == self.rank, -1)
            output = per_token(self.experts, x, ids, scores)
            output.backward(self.upstream[rank])
            if rank == self.rank:
                results = _results(output, x, scores) | {"decoded output": output[:FEW_TOKENS]}
        return results | {f"gradient of {name}": grad / self.ranks for name, grad in self._stacked(True).items()}

    def actual(self, device: torch.device, settings: dict) -> dict:
        experts = StackedMLP(LOCAL, WIDTH, HIDDEN, device=device)
        experts.load_state_dict(self._stacked(False))
        x, ids, scores = self._inputs(self.rank, device)
        output = RoutedExperts(experts, **settings)(x, ids, scores)
        output.backward(self.upstream[self.rank].to(device))
        with torch.no_grad():
            decoded = RoutedExperts(experts)(x[:FEW_TOKENS], ids[:FEW_TOKENS], scores[:FEW_TOKENS])
        grads = {f"gradient of {name}": parameter.grad for name, parameter in experts.named_parameters()}
        return _results(output, x, scores) | {"decoded output": decoded} | grads


def _results(output: Tensor, x: Tensor, scores: Tensor) -> dict:
    return {"output": output, "gradient of the input": x.grad, "gradient of the scores": scores.grad}


def layer(device: torch.device) -> Iterator[Finding]:
    trial = Trial()
    expected = trial.expected()
    faults = []
    for schedule, settings in SCHEDULES.items():
        for name, actual in trial.actual(device, settings).items():
            error = ((actual.cpu() - expected[name]).norm() / expected[name].norm().clamp(min=1e-9)).item()
            if not error < TOLERANCE:
                faults.append(f"on the {schedule} schedule, the {name} is off by {error:.1e}")
    yield from (Finding("layer", fault, Level.FAULT) for fault in faults)
    if not faults:
        yield Finding("layer", "outputs and gradients equal the reference's: pipelined, blocking and decoding")
