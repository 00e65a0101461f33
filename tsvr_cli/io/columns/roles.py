"""Assign roles (target, feature, weight, group, order) to columns, from the options and the file's metadata."""

from collections.abc import Collection

from tsvr_cli.errors import TsvrError, UsageError
from tsvr_cli.io.options import ColumnRoleOptions
from tsvr_cli.io.parsing.table import NameResolver, RawTable
from tsvr_cli.io.parsing.tokens import quote_text

# Pairs of options that may name the same column.
COMPATIBLE_OPTIONS = [
    {"--features", "--categorical"},
    {"--features", "--order"},
    {"--features", "--drop"},
    {"--group", "--order"},
    {"--group", "--categorical"},
    *({"--drop", option} for option in ("--categorical", "--weights", "--group", "--order")),
]


class ColumnRoles:
    """The column options resolved to zero-based positions in `table`. Conflicting options raise UsageError."""

    def __init__(self, table: RawTable, options: ColumnRoleOptions) -> None:
        self.table, self.name_index, self.options = table, NameResolver(table.column_names), options
        self.is_series = options.lags is not None or options.horizon is not None or options.season is not None
        self.options_by_position: dict[int, list[str]] = {}
        self.weight_position = self._resolve_column("--weights", options.weights)
        self.group_position = self._resolve_column("--group", options.group)
        self.order_position = self._resolve_column("--order", options.order)
        self.target_positions = self._resolve_columns("--target", options.target)
        if options.target and not self.target_positions:
            raise UsageError("--target does not select any column.")
        if self.weight_position is None and table.weight_index is not None:
            self.weight_position = self._assign_role("--weights", table.weight_index)
        self.dropped_positions = set(self._resolve_columns("--drop", options.drop))
        self.feature_positions = set(self._resolve_columns("--features", options.features))
        categorical_positions = set(self._resolve_columns("--categorical", options.categorical))
        # Forced columns are never excluded as free text or as identifiers.
        self.forced_positions = self.feature_positions | categorical_positions
        self.categorical_positions = categorical_positions | set(table.categorical_indices)
        # Auxiliary columns are read, but are not features by default.
        self.auxiliary_positions = {
            position
            for position in (self.weight_position, self.group_position, self.order_position, table.weight_index)
            if position is not None
        }
        self.text_positions = self.categorical_positions | (
            {self.group_position} if self.group_position is not None else set()
        )
        unused_positions = self.dropped_positions - self.auxiliary_positions
        if self.feature_positions and self.target_positions:
            unused_positions |= (
                set(range(len(table.column_names)))
                - self.feature_positions
                - self.auxiliary_positions
                - set(self.target_positions)
            )
        self.required_positions = [
            position for position in range(len(table.column_names)) if position not in unused_positions
        ]
        if not self.required_positions:
            raise UsageError("--drop removes every column.")

    def select_targets(self, available_positions: Collection[int]) -> list[int]:
        """Return the positions of --target, else of the declared target, else of the last column without a role.

        Without --target, the target must be in `available_positions`.
        """
        if self.target_positions:
            return self.target_positions
        candidates = [
            position
            for position in available_positions
            if position not in self.options_by_position and position not in self.auxiliary_positions
        ]
        if not candidates:
            raise TsvrError("no column is available as the target. Specify one with --target.")
        return [
            self.table.target_index
            if self.table.target_index in candidates and self.table.target_index is not None
            else candidates[-1]
        ]

    def select_features(self, target_position: int, available_positions: Collection[int]) -> list[int]:
        """Return the positions of --features, else the `available_positions` that are neither targets nor auxiliary.

        `target_position` is the position of the current target. If the file format declares its features, the default
        selection is restricted to those features.
        """
        if self.feature_positions:
            return sorted(self.feature_positions - self.dropped_positions)
        declared_positions = self.table.feature_indices
        excluded_positions = {target_position, *self.target_positions, *self.auxiliary_positions}
        return [
            position
            for position in available_positions
            if position not in excluded_positions and (not declared_positions or position in declared_positions)
        ]

    def _resolve_column(self, option: str, selector: str | None) -> int | None:
        return (
            None if selector is None else self._assign_role(option, self.name_index.resolve_selector(option, selector))
        )

    def _resolve_columns(self, option: str, selectors: tuple[str, ...]) -> list[int]:
        """Assign the columns that match `selectors` to `option`. Ranges and patterns skip conflicting columns."""
        conflicting_positions = {
            position
            for position, assigned_options in self.options_by_position.items()
            if any({option, assigned_option} not in COMPATIBLE_OPTIONS for assigned_option in assigned_options)
        }
        return [
            self._assign_role(option, position)
            for position in self.name_index.resolve_selectors(option, selectors, conflicting_positions)
        ]

    def _assign_role(self, option: str, position: int) -> int:
        """Record that `option` selects `position`, and return `position`. Raise UsageError on a conflict."""
        for assigned_option in self.options_by_position.setdefault(position, []):
            if {option, assigned_option} not in COMPATIBLE_OPTIONS:
                raise UsageError(
                    f"column {quote_text(self.table.column_names[position])} cannot be used for both "
                    f"{assigned_option} and {option}."
                )
        self.options_by_position[position].append(option)
        return position
