"""The interface of a search strategy, and the one procedure that tunes it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from shortlist.ivf.search.request import Plan
from shortlist.ivf.tuning.samples import Sample

# Nominal losses, as multiples of the allowed loss. The first is low since the criterion adds a margin.
_INITIAL_LOSS = 0.6
_MAX_LOSS = 1.5
_MIN_LOSS = 1e-5  # Absolute. No sample can resolve less.
# The bisection stops at a passing plan that uses this much of the allowed loss, or after this many trials.
_CONVERGED_LOSS = 0.92
_MAX_TRIALS = 4

Curve = list[tuple[float, float, float]]  # Recall, items scanned and work, for increasingly wide searches.


class Strategy(ABC):
    """A family of plans with one parameter: a lower `nominal_loss` gives a wider search."""

    @abstractmethod
    def create_plan(self, nominal_loss: float) -> Plan: ...

    @abstractmethod
    def measure_loss(self, nominal_loss: float) -> float:
        """The criterion's loss for that plan on the tuning set."""

    def finalize_plan(self, plan: Plan) -> Plan:
        """A validated plan, widened by anything else that the whole sample shows."""
        return plan

    def compute_curve(self) -> Curve:
        return []


@dataclass(frozen=True)
class ExactStrategy(Strategy):
    k: int

    def create_plan(self, nominal_loss: float) -> Plan:
        return Plan.exact(self.k)

    def measure_loss(self, nominal_loss: float) -> float:
        return 0.0


def tune_strategy(strategy: Strategy, validation_set: Sample, recall: float) -> Plan | None:
    """The narrowest plan found that meets `recall` on the tuning set and on `validation_set`, if any."""
    allowed_loss = 1 - recall
    nominal_loss = _bisect_loss(strategy, allowed_loss)
    while nominal_loss >= _MIN_LOSS:
        plan = strategy.create_plan(nominal_loss)
        if plan.search == "exact":
            return plan
        loss = validation_set.measure_loss(plan, is_validation=True)
        if loss <= allowed_loss:
            return plan
        # Large steps: each attempt costs a search, and makes the validation set less independent.
        nominal_loss *= float(np.clip(0.85 * allowed_loss / loss, 0.3, 0.75))
    return None


def _bisect_loss(strategy: Strategy, allowed_loss: float) -> float:
    """The highest nominal loss found that passes on the tuning set, or 0."""
    passed = 0.0
    failed = min(_MAX_LOSS * allowed_loss, 0.9)
    nominal_loss = max(_INITIAL_LOSS * allowed_loss, _MIN_LOSS)
    trial_count = 0
    while nominal_loss >= _MIN_LOSS:
        ratio = strategy.measure_loss(nominal_loss) / allowed_loss
        trial_count += 1
        if ratio <= 1:
            passed = nominal_loss
        else:
            failed = nominal_loss
        if _CONVERGED_LOSS <= ratio <= 1 or (
            passed and (trial_count >= _MAX_TRIALS or failed < 1.1 * passed)
        ):
            break
        # Aim at the middle of the converged range. The measured loss grows slower than the nominal one.
        step = float(np.clip(((1 + _CONVERGED_LOSS) / 2 / max(ratio, 1e-3)) ** 1.3, 0.2, 3))
        nominal_loss *= step / 2 if trial_count > _MAX_TRIALS else step
        if not passed < nominal_loss < failed:
            nominal_loss = (passed * failed) ** 0.5
    return passed
