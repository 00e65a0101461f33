"""A discrete space of hyperparameter values, searched exhaustively or by pattern search."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import inf, log, prod
from operator import ne

from tsvr_cli.errors import TsvrError
from tsvr_cli.parameters import Parameter, ParameterRange, Params, PilotEstimates
from tsvr_cli.progress import ProgressCounter

type UserValues = dict[str, tuple[float, ...]]  # from -p: one value fixes a hyperparameter, several are searched
type Point = tuple[int, ...]  # an index into the values of each dimension
type ScoreFunction = Callable[[list[Params]], Iterable[float]]

MAX_GRID_SIZE = 200_000
MAX_EXHAUSTIVE_USER_VALUES = 25  # the default search tries all combinations of -p values up to this count
DEFAULT_TIE_TOLERANCE = 1e-3  # relative to the score


class NoCandidateError(TsvrError):
    """No candidate of a search has a finite score."""

    def __init__(self, message: str = "no candidate could be fitted; check the values given with -p") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class SearchDimension:
    """The values of one hyperparameter, or of its per-bound variants if they are tied."""

    label: str
    param_names: tuple[str, ...]  # each is set to the dimension's value
    values: tuple[float, ...]  # from the simplest model to the most complex
    start_index: int = 0
    stride: int = 1
    relative_to: tuple[str, ...] = ()  # if set, the values are fractions of these hyperparameters
    is_user_specified: bool = False
    relative_label: str = ""  # the shared name of `relative_to`

    @property
    def title(self) -> str:
        return f"{self.label}/{self.relative_label}" if self.relative_to else self.label

    @property
    def is_searched(self) -> bool:
        return len(self.values) > 1


def make_dimensions(
    parameters: Sequence[Parameter], user_values: UserValues, estimates: PilotEstimates, use_grid: bool
) -> list[SearchDimension]:
    """Return a dimension for each of `parameters`, or for each of its bounds if `user_values` sets one separately.

    `user_values`, from -p, override the default ranges, which depend on `estimates`. `use_grid` selects the grid values
    of those ranges.
    """
    dimensions, names_by_label = [], {parameter.name: parameter.bound_names for parameter in parameters}
    for parameter in parameters:
        is_untied = any(name in user_values and name != parameter.name for name in parameter.bound_names)
        all_indices = list(range(len(parameter.bound_names)))
        for indices in [[index] for index in all_indices] if is_untied else [all_indices]:
            names = tuple(parameter.bound_names[index] for index in indices)
            label = names[0] if is_untied else parameter.name
            # A hyperparameter that must be smaller gives a lower bound: a fixed nu excludes every c <= nu.
            smaller_values = [
                user_values.get(other.bound_names[index]) or user_values.get(other.name) or (0,)
                for other in parameters
                if other.upper_limit_parameter == parameter.name
                for index in indices
            ]
            relative_to = (
                tuple(names_by_label[parameter.upper_limit_parameter][index] for index in indices)
                if parameter.upper_limit_parameter
                else ()
            )
            dimension = _make_dimension(
                label,
                names,
                parameter.get_default(estimates),
                user_values.get(label) or user_values.get(parameter.name),
                use_grid,
                max(map(min, smaller_values), default=0),
                relative_to,
            )
            dimensions.append(replace(dimension, relative_label=parameter.upper_limit_parameter or ""))
    return dimensions


def _make_dimension(
    label: str,
    param_names: tuple[str, ...],
    default: ParameterRange | float,
    user_values: tuple[float, ...] | None,
    use_grid: bool,
    lower_bound: float,
    relative_to: tuple[str, ...],
) -> SearchDimension:
    value_range = (
        default if isinstance(default, ParameterRange) else ParameterRange((default,), (default,), default, "larger")
    )
    values = user_values or (value_range.grid if use_grid else value_range.values)
    if lower_bound:
        feasible = tuple(value for value in values if value > lower_bound)
        values = feasible or tuple(lower_bound * 2.0**exponent for exponent in range(1, 6))
    values = tuple(sorted(values, reverse=value_range.simpler_direction == "larger"))
    start = min(values) if user_values and relative_to else value_range.initial_value
    start_index = min(range(len(values)), key=lambda index: abs(log((values[index] + 1e-300) / (start + 1e-300))))
    stride = value_range.initial_stride if len(values) > 4 else 1
    relative_to = () if user_values else relative_to
    return SearchDimension(label, param_names, values, start_index, stride, relative_to, bool(user_values))


@dataclass(frozen=True)
class Selection:
    """The selected point of one search space, and the scores of all evaluated points."""

    dimensions: Sequence[SearchDimension]
    point: Point
    params: dict[str, float]
    scores: dict[Point, float]  # only the finite ones
    boundary_names: tuple[str, ...]  # dimensions in which the score still decreases at the end of the range

    @property
    def searched_names(self) -> tuple[str, ...]:
        return tuple(dimension.label for dimension in self.dimensions if dimension.is_searched)

    @property
    def evaluated_values(self) -> dict[str, tuple[float, ...]]:
        return {
            dimension.title: tuple(sorted({dimension.values[point[axis]] for point in self.scores}))
            for axis, dimension in enumerate(self.dimensions)
        }

    def tabulate_scores(self, score_unit: float) -> dict[str, tuple[float, ...]]:
        """Return a column for each searched dimension and one of scores times `score_unit`, with a row per point."""
        points = sorted(self.scores)
        columns = {
            dimension.title: tuple(dimension.values[point[axis]] for point in points)
            for axis, dimension in enumerate(self.dimensions)
            if dimension.is_searched
        }
        return columns | {"score": tuple(score_unit * self.scores[point] for point in points)}


class SearchSpace:
    """The Cartesian product of `dimensions`, restricted to the hyperparameters that satisfy `is_feasible`."""

    def __init__(
        self, dimensions: Sequence[SearchDimension], is_feasible: Callable[[Params], bool] = lambda _: True
    ) -> None:
        self.dimensions, self._is_feasible = dimensions, is_feasible
        self.searched_names = tuple(dimension.label for dimension in dimensions if dimension.is_searched)
        self.size = prod(len(dimension.values) for dimension in dimensions)
        self.start_point = tuple(dimension.start_index for dimension in dimensions)

    def get_params(self, point: Point) -> dict[str, float]:
        params = {
            name: float(dimension.values[index])
            for dimension, index in zip(self.dimensions, point, strict=True)
            for name in dimension.param_names
        }
        for dimension in self.dimensions:
            for name, reference_name in zip(dimension.param_names, dimension.relative_to, strict=False):
                params[name] *= params[reference_name]
        return params

    @property
    def start_params(self) -> dict[str, float]:
        return self.get_params(self.start_point)

    def with_start(self, point: Point, use_unit_stride: bool = False) -> SearchSpace:
        dimensions = [
            replace(dimension, start_index=index, stride=1 if use_unit_stride else dimension.stride)
            for dimension, index in zip(self.dimensions, point, strict=True)
        ]
        return SearchSpace(dimensions, self._is_feasible)

    def search(
        self,
        score: ScoreFunction,
        is_exhaustive: bool = False,
        tie_tolerance: float = DEFAULT_TIE_TOLERANCE,
        min_stride: int = 1,
    ) -> Selection:
        """Minimize `score` over all points if `is_exhaustive` or for a small user grid, otherwise by pattern search.

        The pattern search halves its stride down to `min_stride`. Scores within the relative `tie_tolerance` are tied.
        """
        scores: dict[Point, float] = {}
        # A grid search reports its own progress.
        counter = ProgressCounter() if self.searched_names and not is_exhaustive else None

        def evaluate(points: Iterable[Point], expected_iterations: int = 1) -> None:
            new_params = {point: self.get_params(point) for point in points if point not in scores}
            feasible = {point: params for point, params in new_params.items() if self._is_feasible(params)}
            scores.update(dict.fromkeys(new_params, inf))
            if not feasible:
                return
            if counter:
                counter.set_remaining_count(expected_iterations * len(feasible))
            new_scores = zip(feasible, score(list(feasible.values())), strict=True)
            scores.update((point, float(value)) for point, value in new_scores if value < inf)
            if counter:
                counter.add_candidates(len(feasible))

        is_user_grid = all(dimension.is_user_specified or not dimension.is_searched for dimension in self.dimensions)
        if is_exhaustive or (is_user_grid and self.size <= MAX_EXHAUSTIVE_USER_VALUES):
            evaluate(self._list_points())
        else:
            center, stride = self.start_point, max(dimension.stride for dimension in self.dimensions)
            while True:
                evaluate(self._iterate_neighbors(center, stride), 1 + (stride // min_stride).bit_length())
                best = min(scores, key=scores.__getitem__)
                if not scores[best] * (1 + tie_tolerance) < scores[center]:
                    if stride <= min_stride:
                        break
                    stride //= 2
                center = best
        if counter:
            counter.set_remaining_count(0)
        return self.select_best(scores, tie_tolerance)

    def select_best(self, scores: dict[Point, float], tie_tolerance: float = DEFAULT_TIE_TOLERANCE) -> Selection:
        """Select the simplest point in `scores` whose score is within `tie_tolerance` of the minimum."""
        scores = {point: score for point, score in scores.items() if score < inf}
        if not scores:
            raise NoCandidateError
        max_tied_score = min(scores.values()) * (1 + tie_tolerance)
        tied_points = (point for point, score in scores.items() if score <= max_tied_score)
        best = min(tied_points, key=lambda point: (sum(point), scores[point], point))
        boundary_names = []
        for axis, (dimension, index) in enumerate(zip(self.dimensions, best, strict=True)):
            other_scores = [score for point, score in scores.items() if point[axis] != index]
            is_at_boundary = index == len(dimension.values) - 1 or (index == 0 and not dimension.relative_to)
            if is_at_boundary and other_scores and min(other_scores) > scores[best] * (1 + 5 * DEFAULT_TIE_TOLERANCE):
                boundary_names.append(dimension.label)
        return Selection(self.dimensions, best, self.get_params(best), scores, tuple(boundary_names))

    def _list_points(self) -> list[Point]:
        if self.size > MAX_GRID_SIZE:
            raise TsvrError(
                f"the grid has {self.size:,} candidates, which exceeds the limit of {MAX_GRID_SIZE:,}; "
                "restrict it with -p or omit --search grid"
            )
        return list(product(*(range(len(dimension.values)) for dimension in self.dimensions)))

    def _iterate_neighbors(self, center: Point, max_stride: int) -> Iterable[Point]:
        """Return the points that differ from `center` by at most `max_stride` in each of up to two dimensions.

        Two dimensions vary together because hyperparameters interact.
        """
        indices_by_axis = []
        for dimension, index in zip(self.dimensions, center, strict=True):
            stride, last_index = min(dimension.stride, max_stride), len(dimension.values) - 1
            indices_by_axis.append(dict.fromkeys((index, max(index - stride, 0), min(index + stride, last_index))))
        return (point for point in product(*indices_by_axis) if sum(map(ne, point, center, strict=True)) <= 2)
