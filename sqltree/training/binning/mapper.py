"""Selects the cheapest coding that suits each feature, and leaves out the unusable features."""

from sqltree.errors import LimitError
from sqltree.limits import MAX_CATEGORIES
from sqltree.training.binning.attribute import Attribute
from sqltree.training.binning.dictionary import create_dictionaries
from sqltree.training.binning.grid import bin_numbers, bin_timestamps, code_by_offset
from sqltree.training.diagnostics import find_exclusion_reason
from sqltree.training.roles import ColumnRoles
from sqltree.training.rows import TrainingRows

_MAX_OFFSET_CODES = 4096


class BinMapper:
    """Codes the features of a fit. The result is in `attributes` and `exclusion_reasons`."""

    def __init__(self, rows: TrainingRows, roles: ColumnRoles, max_bins: int | None) -> None:
        self._rows = rows
        self._roles = roles
        self._max_bins = max_bins
        self.attributes: dict[int, Attribute] = {}
        self.exclusion_reasons: dict[int, str] = {}

    def bin_features(self, *, refines_bins: bool) -> None:
        """Code every feature. `refines_bins` tells whether a split can fall inside a bin."""
        self._code_narrow_integers()
        if self._max_bins:
            self._code_on_grids(self._max_bins, refines_bins=refines_bins)
        self._code_by_dictionaries(categorical=False)
        self._code_by_dictionaries(categorical=True)
        self.attributes = dict(sorted(self.attributes.items()))

    def _code_narrow_integers(self) -> None:
        for index, feature in enumerate(self._roles.features):
            profile = self._rows.profiles[index]
            max_codes = (None if feature.categorical else self._max_bins) or _MAX_OFFSET_CODES
            if not profile.known_count:
                self._accept_feature(index, 0, 0)
            elif (
                attribute := code_by_offset(index, feature.column, profile, max_codes)
            ) and self._accept_feature(index, attribute.code_count, self._rows.total_weight):
                self.attributes[index] = attribute

    def _code_on_grids(self, max_bins: int, *, refines_bins: bool) -> None:
        features = self._roles.features
        columns = {index: features[index].column for index in self._list_uncoded(categorical=False)}
        for bin_columns in (bin_numbers, bin_timestamps):
            for index, attribute in bin_columns(self._rows, columns, max_bins).items():
                # Without refinement, values may share a bin only when all bins are in use.
                uses_all_bins = len(attribute.bin_upper_bounds) == max_bins
                if refines_bins or uses_all_bins or not attribute.mixed_bins:
                    self.attributes[index] = attribute

    def _code_by_dictionaries(self, *, categorical: bool) -> None:
        features = self._roles.features
        columns = {i: features[i].column for i in self._list_uncoded(categorical=categorical)}
        prefix = "categories" if categorical else "values"
        for dictionary in create_dictionaries(self._rows, columns, prefix):
            sizes = dictionary.sizes
            usable = [i for i in dictionary.columns if self._accept_feature(i, *sizes[i])]
            max_bins = None if categorical else self._max_bins
            self.attributes |= dictionary.create_attributes(usable, max_bins)

    def _list_uncoded(self, *, categorical: bool) -> list[int]:
        return [
            index
            for index, feature in enumerate(self._roles.features)
            if feature.categorical is categorical
            and index not in self.attributes
            and index not in self.exclusion_reasons
        ]

    def _accept_feature(self, index: int, distinct_count: int, known_weight: float) -> bool:
        """Return whether the feature is usable. If not, record the reason."""
        reason = find_exclusion_reason(index, self._roles, self._rows, distinct_count, known_weight)
        feature = self._roles.features[index]
        if reason:
            self.exclusion_reasons[index] = reason
        elif feature.categorical and distinct_count > MAX_CATEGORIES:
            raise LimitError(
                f"{feature.name!r} has {distinct_count:,} categories, and the limit is "
                f"{MAX_CATEGORIES:,}. Exclude it, or group its values."
            )
        return reason is None
