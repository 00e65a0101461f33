"""The schema of the current model file format: one codec for each stored class.

Each field is declared as `attribute=("key", codec)`. Renaming an attribute requires renaming its keyword here, and does
not affect the file. To change a key or a codec, increment FORMAT_VERSION and add a migration.
"""

from tsvr_cli.data.calendar import CalendarEncoder
from tsvr_cli.data.dataset import Column, ColumnFormat, Schema
from tsvr_cli.data.history import LevelShift, SeriesHistory
from tsvr_cli.data.series import Frequency, SeriesSpec
from tsvr_cli.data.time_zone import TimeZone
from tsvr_cli.io.model_file.codecs import (
    ARRAY_CODEC,
    BOOLEAN_CODEC,
    FLOAT_CODEC,
    INTEGER_CODEC,
    MATRIX_CODEC,
    STRING_CODEC,
    ColumnarCodec,
    DictCodec,
    EnumCodec,
    OptionalCodec,
    StructCodec,
    TupleCodec,
)
from tsvr_cli.kernels.feature_maps import Expansion
from tsvr_cli.kernels.kernel import Kernel, KernelComponent
from tsvr_cli.kernels.learned.basis import AdditiveFeatureMap, LinearSpline, RankWarp
from tsvr_cli.kernels.partition import BlockExpansion, PartitionTree
from tsvr_cli.model.envelope import Envelope
from tsvr_cli.model.interval import ConformalInterval, IntervalBasis, IntervalShape
from tsvr_cli.model.model import FitRecord, Model, ModelSet, TuningRecord
from tsvr_cli.preprocessing.categories import OneHotEncoder, TargetEncoder
from tsvr_cli.preprocessing.encoder import FeatureEncoder

FORMAT_VERSION = 5

COLUMN_KIND_CODEC = EnumCodec("number", "boolean", "date", "time", "category")
TIME_ZONE_CODEC = StructCodec(
    TimeZone,
    name=("name", STRING_CODEC),
    offset=("offset", INTEGER_CODEC),
    local_offsets=("local_offsets", OptionalCodec(TupleCodec(INTEGER_CODEC))),
)
COLUMN_FORMAT_CODEC = StructCodec(
    ColumnFormat,
    decimal_separator=("mark", STRING_CODEC),
    delimiter=("delimiter", STRING_CODEC),
    unit=("unit", STRING_CODEC),
    has_magnitude_suffixes=("multiples", BOOLEAN_CODEC),
    date_order=("date_order", STRING_CODEC),
    has_compact_dates=("compact_dates", BOOLEAN_CODEC),
    time_zone=("time_zone", OptionalCodec(TIME_ZONE_CODEC)),
    is_utc=("utc", BOOLEAN_CODEC),
)
COLUMNS_CODEC = ColumnarCodec(
    Column,
    name=("name", STRING_CODEC),
    kind=("kind", COLUMN_KIND_CODEC),
    categories=("levels", TupleCodec(STRING_CODEC)),
    file_index=("position", INTEGER_CODEC),
    format=("notation", COLUMN_FORMAT_CODEC),
    alternative_tokens=("spellings", TupleCodec(STRING_CODEC)),
)
SCHEMA_CODEC = StructCodec(
    Schema,
    columns=("columns", COLUMNS_CODEC),
    target_name=("target", STRING_CODEC),
    target_file_index=("target_position", INTEGER_CODEC),
    file_column_count=("file_width", INTEGER_CODEC),
    has_header=("named", BOOLEAN_CODEC),
    missing_tokens=("gap_words", TupleCodec(STRING_CODEC)),
    target_kind=("target_kind", COLUMN_KIND_CODEC),
    target_format=("target_notation", COLUMN_FORMAT_CODEC),
    libsvm_index_base=("first_index", OptionalCodec(INTEGER_CODEC)),
    other_target_indices=("other_targets", TupleCodec(INTEGER_CODEC)),
)
ENCODER_CODEC = StructCodec(
    FeatureEncoder,
    numeric_indices=("numeric", ARRAY_CODEC),
    mean=("mean", ARRAY_CODEC),
    std=("deviation", ARRAY_CODEC),
    minimum=("lowest", ARRAY_CODEC),
    maximum=("highest", ARRAY_CODEC),
    missing_indicator_indices=("flagged", ARRAY_CODEC),
    missing_fractions=("gap_shares", ARRAY_CODEC),
    one_hot_encoders=(
        "one_hots",
        TupleCodec(
            StructCodec(
                OneHotEncoder,
                column_index=("column", INTEGER_CODEC),
                output_indices=("slots", ARRAY_CODEC),
                fractions=("shares", ARRAY_CODEC),
                unseen_encoding=("unseen", ARRAY_CODEC),
            )
        ),
    ),
    target_encoders=(
        "effects",
        TupleCodec(
            StructCodec(
                TargetEncoder,
                column_index=("column", INTEGER_CODEC),
                effects=("effects", ARRAY_CODEC),
                fractions=("shares", ARRAY_CODEC),
            )
        ),
    ),
    calendar_encoders=(
        "calendars",
        TupleCodec(
            StructCodec(
                CalendarEncoder,
                column_index=("column", INTEGER_CODEC),
                has_season=("season", BOOLEAN_CODEC),
                has_weekday=("weekday", BOOLEAN_CODEC),
                has_hour=("hour", BOOLEAN_CODEC),
                means=("means", ARRAY_CODEC),
                covariance=("covariance", ARRAY_CODEC),
            )
        ),
    ),
    should_standardize=("standardise", BOOLEAN_CODEC),
    scaled_variances=("variances", OptionalCodec(ARRAY_CODEC)),
)
KERNEL_COMPONENT_CODEC = StructCodec(
    KernelComponent,
    kind=("shape", EnumCodec("rbf", "laplace", "cauchy", "poly", "additive")),
    metric=("metric", ARRAY_CODEC),
    weight=("weight", FLOAT_CODEC),
    degree=("degree", INTEGER_CODEC),
    coef0=("coef0", FLOAT_CODEC),
)
LINEAR_SPLINE_CODEC = StructCodec(
    LinearSpline, feature_index=("column", INTEGER_CODEC), knots=("knots", ARRAY_CODEC), values=("values", ARRAY_CODEC)
)
ADDITIVE_BASIS_CODEC = StructCodec(
    AdditiveFeatureMap,
    limits=("limits", ARRAY_CODEC),
    center=("centre", ARRAY_CODEC),
    scales=("scales", ARRAY_CODEC),
    splines=("curves", TupleCodec(LINEAR_SPLINE_CODEC)),
)
KERNEL_CODEC = StructCodec(
    Kernel,
    components=("parts", TupleCodec(KERNEL_COMPONENT_CODEC)),
    origin=("origin", ARRAY_CODEC),
    warp=(
        "warp",
        OptionalCodec(
            StructCodec(
                RankWarp, knots=("knots", ARRAY_CODEC), ranks=("ranks", ARRAY_CODEC), blend=("blend", ARRAY_CODEC)
            )
        ),
    ),
    additive_map=("additive", OptionalCodec(ADDITIVE_BASIS_CODEC)),
)
PARTITION_TREE_CODEC = StructCodec(
    PartitionTree,
    directions=("directions", ARRAY_CODEC),
    thresholds=("cuts", ARRAY_CODEC),
    children=("children", ARRAY_CODEC),
)
LOCAL_EXPANSION_CODEC = StructCodec(
    BlockExpansion,
    tree=("tree", PARTITION_TREE_CODEC),
    features=("rows", ARRAY_CODEC),
    end_indices=("ends", ARRAY_CODEC),
    coefficients=("coefficients", ARRAY_CODEC),
    landmark_coefficients=("of_landmarks", ARRAY_CODEC),
)
EXPANSION_CODEC = StructCodec(
    Expansion,
    coefficients=("coefficients", ARRAY_CODEC),
    biases=("biases", ARRAY_CODEC),
    kernel=("kernel", OptionalCodec(KERNEL_CODEC)),
    landmarks=("landmarks", OptionalCodec(MATRIX_CODEC)),
    local_expansion=("local", OptionalCodec(LOCAL_EXPANSION_CODEC)),
)
TUNING_RECORD_CODEC = StructCodec(
    TuningRecord,
    searched_names=("searched", TupleCodec(STRING_CODEC)),
    candidate_count=("candidates", INTEGER_CODEC),
    rmse=("rmse", FLOAT_CODEC),
    scheme=("scheme", STRING_CODEC),
    is_nested=("nested", BOOLEAN_CODEC),
    boundary_names=("edges", TupleCodec(STRING_CODEC)),
    metric=("metric", STRING_CODEC),
    mae=("mae", OptionalCodec(FLOAT_CODEC)),
    r2=("r2", OptionalCodec(FLOAT_CODEC)),
    baseline_score=("of_the_mean", OptionalCodec(FLOAT_CODEC)),
    bias=("bias", OptionalCodec(FLOAT_CODEC)),
    evaluated_values=("tried", DictCodec(TupleCodec(FLOAT_CODEC))),
    candidate_scores=("scores", DictCodec(TupleCodec(FLOAT_CODEC))),
    dominant_row_labels=("dominant_rows", TupleCodec(STRING_CODEC)),
    dominant_fraction=("dominant_share", FLOAT_CODEC),
)
FIT_RECORD_CODEC = StructCodec(
    FitRecord,
    algorithm_name=("algo", STRING_CODEC),
    title=("title", STRING_CODEC),
    kernel_name=("kernel", STRING_CODEC),
    params=("params", DictCodec(FLOAT_CODEC)),
    dataset_name=("dataset", STRING_CODEC),
    row_count=("rows", INTEGER_CODEC),
    is_weighted=("weighted", BOOLEAN_CODEC),
    representation=("route", STRING_CODEC),
    is_exact=("exact", BOOLEAN_CODEC),
    solver=("solver", STRING_CODEC),
    duality_gap=("duality_gap", FLOAT_CODEC),
    gap_tolerance=("gap_tolerance", FLOAT_CODEC),
    support_vector_count=("support_vectors", INTEGER_CODEC),
    fit_seconds=("fit_seconds", FLOAT_CODEC),
    tune_seconds=("tune_seconds", FLOAT_CODEC),
    tuning=("tuning", OptionalCodec(TUNING_RECORD_CODEC)),
    version=("version", STRING_CODEC),
    seed=("seed", OptionalCodec(INTEGER_CODEC)),
    bias_correction=("bias_correction", FLOAT_CODEC),
    downweighted_row_count=("downweighted_rows", INTEGER_CODEC),
)
CONFORMAL_INTERVAL_CODEC = StructCodec(
    ConformalInterval,
    level=("level", FLOAT_CODEC),
    calibration_row_count=("calibration_rows", INTEGER_CODEC),
    basis=(
        "basis",
        StructCodec(
            IntervalBasis,
            directions=("directions", ARRAY_CODEC),
            knots=("knots", ARRAY_CODEC),
            kernel=("kernel", OptionalCodec(KERNEL_CODEC)),
            landmarks=("centres", ARRAY_CODEC),
            whitening=("whitening", ARRAY_CODEC),
        ),
    ),
    shape=(
        "shape",
        StructCodec(
            IntervalShape,
            log_scale_coefficients=("log_spread", ARRAY_CODEC),
            log_scale_bounds=("spread_limits", ARRAY_CODEC),
            quantile_coefficients=("quantiles", ARRAY_CODEC),
        ),
    ),
    conformal_quantile=("stretch", FLOAT_CODEC),
    min_width=("min_width", FLOAT_CODEC),
    should_widen_outside_range=("widens_outside", BOOLEAN_CODEC),
)
FREQUENCY_CODEC = StructCodec(
    Frequency,
    kind=("kind", COLUMN_KIND_CODEC),
    unit=("unit", EnumCodec("even", "working day", "month")),
    origin=("origin", FLOAT_CODEC),
    step_size=("step", FLOAT_CODEC),
    day_of_month=("day", INTEGER_CODEC),
)
SERIES_CODEC = StructCodec(
    SeriesSpec,
    time_column_index=("column", INTEGER_CODEC),
    uses_time_feature=("timed", BOOLEAN_CODEC),
    frequency=("clock", FREQUENCY_CODEC),
    lags=("lags", TupleCodec(INTEGER_CODEC)),
    seasonal_period=("season", INTEGER_CODEC),
    horizon=("horizon", INTEGER_CODEC),
    has_local_time_column=("has_local_column", BOOLEAN_CODEC),
)
LEVEL_SHIFT_CODEC = StructCodec(
    LevelShift,
    step=("step", INTEGER_CODEC),
    magnitude=("size", FLOAT_CODEC),
    is_multiplicative=("multiplicative", BOOLEAN_CODEC),
)
SERIES_HISTORY_CODEC = StructCodec(
    SeriesHistory,
    series=("series", SERIES_CODEC),
    schema=("schema", SCHEMA_CODEC),
    start_step=("start", INTEGER_CODEC),
    values=("values", ARRAY_CODEC),
    interval_scales=("widening", ARRAY_CODEC),
    level_shift=("level_shift", OptionalCodec(LEVEL_SHIFT_CODEC)),
)
MODEL_CODEC = StructCodec(
    Model,
    schema=("schema", SCHEMA_CODEC),
    encoder=("encoder", ENCODER_CODEC),
    twin_functions=("twins", EXPANSION_CODEC),
    record=("record", FIT_RECORD_CODEC),
    interval=("band", OptionalCodec(CONFORMAL_INTERVAL_CODEC)),
    training_sample=("sample", OptionalCodec(MATRIX_CODEC)),
    interval_bounds=("stops", ARRAY_CODEC),
    prediction_bounds=("limits", ARRAY_CODEC),
    is_logarithmic=("logarithmic", BOOLEAN_CODEC),
    envelope=(
        "envelope",
        OptionalCodec(
            StructCodec(Envelope, trend_coefficients=("slopes", ARRAY_CODEC), offsets=("offsets", ARRAY_CODEC))
        ),
    ),
    history=("past", OptionalCodec(SERIES_HISTORY_CODEC)),
)
MODEL_SET_CODEC = StructCodec(ModelSet, models=("models", TupleCodec(MODEL_CODEC)))
