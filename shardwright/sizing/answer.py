"""What `size` found: each cluster that it planned for, and the best of each GPU type."""

import math
from dataclasses import dataclass
from typing import Any

from costmodel.cluster import Cluster
from planner.plan.parallelism import parallel_form
from planner.plan.program import PlanData
from planner.plan.throughput import StepWork
from planner.plan.time_range import step_time_range_s
from shardwright.report.summary import model_text, parallelism_text
from shardwright.sizing.question import DAY_S, HOUR_S, SizeQuestion


@dataclass(frozen=True)
class SizedCluster:
    """The figures of one cluster's plan, all predicted. None is for what wasn't asked."""

    cluster: Cluster
    model: str
    degrees: dict[str, int]
    parallelism: str
    samples_per_s: float
    tokens_per_s: float | None
    mfu: float | None
    days: float | None
    days_range: tuple[float, float] | None
    gpu_hours: float | None
    price: float | None  # of one GPU-hour
    is_in_time: bool

    @staticmethod
    def of(plan: PlanData, question: SizeQuestion) -> "SizedCluster":
        work, step_s, cluster = StepWork.of(plan), plan.step_time_s, plan.cluster
        rate = work.tokens_per_s(step_s)
        days = question.tokens / rate / DAY_S if question.tokens and rate else None
        low_s, high_s = step_time_range_s(plan.program, cluster)
        return SizedCluster(
            cluster,
            model_text(plan, work),
            parallel_form(plan).degrees._asdict(),
            parallelism_text(plan),
            (work.samples or 1) / step_s,
            rate,
            work.mfu(step_s),
            days,
            (days * low_s / step_s, days * high_s / step_s) if days else None,
            days and days * cluster.devices * DAY_S / HOUR_S,
            (question.prices or {}).get(cluster.device.name),
            (rate or 0.0) >= question.needed_tokens_per_s,
        )

    @property
    def gpu(self) -> str:
        return self.cluster.device.name

    @property
    def speed(self) -> float:
        return self.tokens_per_s or self.samples_per_s

    @property
    def cost(self) -> float | None:
        return self.price and self.gpu_hours and self.price * self.gpu_hours

    @property
    def rank(self) -> tuple[float, ...]:
        """By cost, then GPU-hours. Without tokens, by an hour's price, then the count of GPUs."""
        amount = self.gpu_hours or self.cluster.devices
        return amount * (self.price or math.inf), amount, -self.speed

    def figures(self) -> dict[str, Any]:
        """Under the keys of `size --json`."""
        return {
            "gpu": self.gpu,
            "cluster": self.cluster.name,
            "parallelism": self.degrees,
            "tokens_per_s": self.tokens_per_s,
            "mfu": self.mfu,
            "days": self.days,
            "gpu_hours": self.gpu_hours,
            "cost": self.cost,
        }


@dataclass(frozen=True)
class SizeAnswer:
    question: SizeQuestion
    tried: tuple[SizedCluster, ...]  # all on which a plan fits
    failures: tuple[str, ...]  # for each GPU type with no cluster, why, and what to change

    @property
    def best(self) -> list[SizedCluster]:
        """Of each GPU type, the smallest cluster that is in time. The best comes first."""
        in_time = [each for each in self.tried if each.is_in_time]
        smallest = {x.gpu: x for x in sorted(in_time, key=lambda x: -x.cluster.devices)}
        return sorted(smallest.values(), key=lambda each: each.rank)

    @property
    def others(self) -> list[SizedCluster]:
        best, gpus = self.best, self.question.gpus
        others = (each for each in self.tried if each not in best)
        return sorted(others, key=lambda each: (gpus.index(each.gpu), each.cluster.devices))
