"""Metrics of one class's scores: ranking, gains, thresholds and calibration.

Rows with equal scores are tied and are never put in order.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

from sqltree.evaluation.aggregates import ScoreBin

_Z_95 = NormalDist().inv_cdf(0.975)


class CurvePoint(NamedTuple):
    """The weight of the positive and negative rows with at least this score."""

    score: float
    positives: float
    negatives: float

    @property
    def weight(self) -> float:
        return self.positives + self.negatives


@dataclass(frozen=True)
class GainsBand:
    """A band of the rows, sorted by descending score. It takes a proportional part of a tie.

    Attributes:
        share_of_rows: The share of all rows in this band and those above it.
        lowest_score: The lowest probability in the band.
        rate: The share of the band's rows that are positive.
        lift: `rate` divided by the overall rate.
        gain: The share of all positive rows in this band and those above it.
        cumulative_lift: `gain` divided by `share_of_rows`.
    """

    share_of_rows: float
    lowest_score: float
    rate: float
    lift: float
    gain: float
    cumulative_lift: float


@dataclass(frozen=True)
class ThresholdMetrics:
    """The result of flagging every row whose probability is at least `threshold`.

    Attributes:
        threshold: The probability.
        flagged_share: The share of rows that are flagged.
        precision: The share of flagged rows that are positive.
        recall: The share of positive rows that are flagged.
        expected_cost: The mean cost per row, for a two-class model with `costs`.
    """

    threshold: float
    flagged_share: float
    precision: float | None
    recall: float | None
    expected_cost: float | None = None


@dataclass(frozen=True)
class CalibrationBin:
    """The rows whose probability is at least `lower` and below `upper`, or equal to 1.

    Attributes:
        lower: The bin's lower edge.
        upper: The bin's upper edge.
        rows: The weight of the rows.
        predicted: The mean probability.
        observed: The share of the rows that are positive.
        observed_low: The lower end of the 95% Wilson interval of `observed`.
        observed_high: Its upper end.
    """

    lower: float
    upper: float
    rows: float
    predicted: float
    observed: float
    observed_low: float
    observed_high: float


class Ranking:
    """Cumulative positive and negative weights by descending score."""

    def __init__(self, bins: Iterable[Sequence[float]]) -> None:
        """Each of `bins` starts with a score and two weights. A score may repeat."""
        self.points = [CurvePoint(math.inf, 0.0, 0.0)]
        for score, positives, negatives, *_ in sorted(map(tuple, bins), reverse=True):
            last = self.points.pop() if self.points[-1].score == score else self.points[-1]
            self.points.append(
                CurvePoint(score, last.positives + positives, last.negatives + negatives)
            )
        _, self.positives, self.negatives = self.points[-1]

    def compute_roc_auc(self) -> float | None:
        """Return the area under the ROC curve, or None if only one class is present."""
        if not (self.positives and self.negatives):
            return None
        area = sum(
            (after.negatives - before.negatives) * (after.positives + before.positives) / 2
            for before, after in pairwise(self.points)
        )
        return area / self.positives / self.negatives

    def compute_average_precision(self) -> float | None:
        """Return the average precision, or None without positive rows."""
        if not self.positives:
            return None
        area = sum(
            (after.positives - before.positives) * after.positives / after.weight
            for before, after in pairwise(self.points)
        )
        return area / self.positives

    def compute_ks(self) -> float | None:
        """Return the Kolmogorov-Smirnov distance between the two classes' scores."""
        if not (self.positives and self.negatives):
            return None
        return max(
            abs(point.positives / self.positives - point.negatives / self.negatives)
            for point in self.points
        )

    def compute_gains(self, shares: Sequence[float]) -> tuple[GainsBand, ...]:
        """Return the bands that end at these ascending `shares` of the rows."""
        if not self.positives:
            return ()
        total_weight = self.positives + self.negatives
        bands, previous_gain = [], 0.0
        for start, share in pairwise((0.0, *shares)):
            score, positives = self._interpolate_top(share * total_weight)
            gain = positives / self.positives
            lift = (gain - previous_gain) / (share - start)
            rate = lift * self.positives / total_weight
            bands.append(GainsBand(share, score, rate, lift, gain, gain / share))
            previous_gain = gain
        return tuple(bands)

    def apply_threshold(
        self, threshold: float, costs: Sequence[Sequence[float]] | None = None
    ) -> ThresholdMetrics:
        """Return the metrics at `threshold`. `costs[actual][flagged]` has the negative first."""
        flagged = self.points[bisect_right(self.points, -threshold, key=lambda it: -it.score) - 1]
        total_weight = self.positives + self.negatives
        expected_cost = None
        if costs is not None:
            expected_cost = (
                costs[0][0] * (self.negatives - flagged.negatives)
                + costs[0][1] * flagged.negatives
                + costs[1][0] * (self.positives - flagged.positives)
                + costs[1][1] * flagged.positives
            ) / total_weight
        return ThresholdMetrics(
            threshold,
            flagged.weight / total_weight,
            flagged.positives / flagged.weight if flagged.weight else None,
            flagged.positives / self.positives if self.positives else None,
            expected_cost,
        )

    def _interpolate_top(self, weight: float) -> tuple[float, float]:
        """Return the lowest score and the positive weight among the top `weight` of rows."""
        index = bisect_left(self.points, weight * (1 - 1e-12), key=lambda point: point.weight)
        before, after = self.points[index - 1], self.points[index]
        fraction = min((weight - before.weight) / (after.weight - before.weight), 1)
        return after.score, before.positives + fraction * (after.positives - before.positives)


def compute_calibration(
    score_bins: Iterable[ScoreBin], thresholds: Sequence[float], samples_per_weight: float
) -> tuple[CalibrationBin, ...]:
    """Return the non-empty bins between `thresholds`.

    `samples_per_weight` converts weight to the number of observations behind an interval.
    """
    edges = sorted({0.0, *thresholds, 1.0})
    members = defaultdict(list)
    for score_bin in score_bins:
        members[min(bisect_right(edges, score_bin.score), len(edges) - 1)].append(score_bin)
    table = []
    for index, bins in sorted(members.items()):
        weight = math.fsum(each.positives + each.negatives for each in bins)
        predicted = math.fsum(each.score_sum for each in bins) / weight
        observed = math.fsum(each.positives for each in bins) / weight
        interval = compute_wilson_interval(observed, weight * samples_per_weight)
        table.append(
            CalibrationBin(edges[index - 1], edges[index], weight, predicted, observed, *interval)
        )
    return tuple(table)


def compute_wilson_interval(rate: float, sample_size: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a `rate` observed in `sample_size` rows."""
    correction = _Z_95**2 / sample_size
    center = (rate + correction / 2) / (1 + correction)
    radius = math.sqrt(correction * (max(rate * (1 - rate), 0) + correction / 4)) / (1 + correction)
    return max(center - radius, 0.0), min(center + radius, 1.0)
