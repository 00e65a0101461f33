"""Model files: backward compatibility, the schema, migrations, and the rejection of invalid files."""

import io
import json
import os
import pickle
import struct
from dataclasses import fields

import joblib
import numpy as np
import pandas as pd
import pytest
from support import HOUSES, ROOT, parse_csv_columns

from tsvr_cli.errors import TsvrError
from tsvr_cli.io.model_file import container, migrations
from tsvr_cli.io.model_file.codecs import StructCodec
from tsvr_cli.io.model_file.container import _compute_checksum, load_models
from tsvr_cli.io.model_file.schema import FORMAT_VERSION, MODEL_SET_CODEC

FIXTURE_DIRECTORY = ROOT / "tests/fixtures"
NEW_HOUSES_PATH = FIXTURE_DIRECTORY / "new_houses.csv"
LINEAR_MODEL_PATH = FIXTURE_DIRECTORY / "format1_linear.joblib"
MARKER_DIRECTORY = "payload_executed"


class PicklePayload:
    """An object that creates `MARKER_DIRECTORY` in the working directory when it is unpickled."""

    def __reduce__(self):
        return os.mkdir, (MARKER_DIRECTORY,)


@pytest.mark.parametrize(
    "fixture_name",
    [*(f"format{version}_{kernel}" for version in "123" for kernel in ("linear", "learned")), "format3_cells"],
)
def test_load_format_versions_1_to_3(tsvr, fixture_name):
    model_path = FIXTURE_DIRECTORY / f"{fixture_name}.joblib"
    actual = parse_csv_columns(tsvr("predict", model_path, NEW_HOUSES_PATH, "--bounds").out)
    expected = parse_csv_columns((FIXTURE_DIRECTORY / f"{fixture_name}.csv").read_text())
    assert list(actual) == list(expected)
    np.testing.assert_allclose(list(actual.values()), list(expected.values()), rtol=1e-8)

    explanation = parse_csv_columns(tsvr("explain", model_path, NEW_HOUSES_PATH).out)
    np.testing.assert_allclose(sum(list(explanation.values())[1:]), expected["prediction"], rtol=1e-8)

    report = tsvr("inspect", model_path, "-f", "json").json
    assert report["algo"] == "tbsvr"
    assert report["target"] == "price"
    assert report["interval"] == 0.9
    assert next(iter(report["importance"])) == "area"


@pytest.mark.parametrize(
    ("fixture_name", "arguments"),
    [
        ("format4_targets", [NEW_HOUSES_PATH]),
        ("format4_series", ["--horizon", 30]),
        ("format5_poly", [FIXTURE_DIRECTORY / "format5_new_rows.csv"]),
        ("format5_series", ["--horizon", 5]),
    ],
)
def test_load_format_versions_4_and_5(tsvr, fixture_name, arguments):
    result = tsvr("predict", FIXTURE_DIRECTORY / f"{fixture_name}.joblib", *arguments, "--bounds")
    expected = pd.read_csv(FIXTURE_DIRECTORY / f"{fixture_name}.csv")
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(result.out)), expected, rtol=1e-8)


@pytest.mark.parametrize("file_name", ["m.joblib", "m"])
def test_joblib_load_returns_only_builtin_types(tsvr, file_name):
    tsvr("fit", HOUSES, "-o", file_name)
    content = joblib.load(file_name)
    assert content["version"] == FORMAT_VERSION
    assert json.loads(content["model"])["models"][0]["record"]["algo"] == "lstsvr"
    assert {type(value) for value in [*content.values(), *content["arrays"]]} == {str, int, list, bytes}
    assert tsvr("predict", file_name, HOUSES).out.count("\n") == 401


def iterate_codecs(codec):
    """Yield `codec` and, recursively, the codecs of its fields or items."""
    yield codec
    if isinstance(codec, StructCodec):
        for _, field_codec in codec.fields.values():
            yield from iterate_codecs(field_codec)
    elif hasattr(codec, "item"):
        yield from iterate_codecs(codec.item)


def test_schema_covers_all_dataclass_fields():
    codecs = list(iterate_codecs(MODEL_SET_CODEC))
    assert len(codecs) > 70
    for codec in codecs:
        if isinstance(codec, StructCodec):
            assert set(codec.fields) == {field.name for field in fields(codec.factory) if field.init}, codec.factory


def test_migrations_cover_all_earlier_versions():
    assert set(migrations.MIGRATIONS) == set(range(1, FORMAT_VERSION))


def test_load_models_applies_migrations_in_order(monkeypatch):
    def make_migration(suffix):
        def append_suffix(document, arrays):
            document["models"][0]["record"]["dataset"] += suffix

        return append_suffix

    monkeypatch.setattr(container, "FORMAT_VERSION", FORMAT_VERSION + 2)
    monkeypatch.setitem(migrations.MIGRATIONS, FORMAT_VERSION, make_migration("A"))
    monkeypatch.setitem(migrations.MIGRATIONS, FORMAT_VERSION + 1, make_migration("B"))
    assert load_models(LINEAR_MODEL_PATH).models[0].record.dataset_name == "housesAB"


def test_unpickle_rejects_oversized_memo_index():
    payload = pickle.PROTO + b"\x04" + pickle.EMPTY_DICT + pickle.LONG_BINPUT + struct.pack("<I", 2**24) + pickle.STOP
    with pytest.raises(pickle.UnpicklingError, match="LONG_BINPUT"):
        container._unpickle_builtins(payload)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_predict_rejects_executable_pickle(tsvr, tmp_path, protocol):
    payload = pickle.dumps({"format": "tsvr-model", "version": 1, "model": PicklePayload()}, protocol)
    (tmp_path / "m").write_bytes(payload)
    tsvr("predict", "m", HOUSES, status=1)
    assert not (tmp_path / MARKER_DIRECTORY).exists()
    pickle.loads(payload)  # positive control: an unrestricted unpickler executes the payload
    assert (tmp_path / MARKER_DIRECTORY).exists()


def test_inspect_rejects_executable_object_array(tsvr, tmp_path):
    np.save("payload.npy", np.array([PicklePayload()]), allow_pickle=True)
    content = joblib.load(LINEAR_MODEL_PATH)
    content["arrays"][0] = (tmp_path / "payload.npy").read_bytes()
    content["sha256"] = _compute_checksum(content["model"], content["arrays"])
    (tmp_path / "m").write_bytes(pickle.dumps(content, 4))
    tsvr("inspect", "m", status=1)
    assert not (tmp_path / MARKER_DIRECTORY).exists()


@pytest.mark.parametrize(
    ("transform_content", "expected_message"),
    [
        pytest.param(lambda content: content[:-200], "truncated", id="truncated"),
        pytest.param(lambda content: content.replace(b"tbsvr", b"ltsvr"), "corrupted or modified", id="modified"),
        pytest.param(
            lambda content: pickle.dumps(pickle.loads(content) | {"version": FORMAT_VERSION + 1}, 4),
            "upgrade tsvr",
            id="newer_version",
        ),
        pytest.param(lambda _: pickle.dumps(np.zeros(3)), "not a tsvr model", id="unrelated_pickle"),
        pytest.param(lambda _: b"", "the file is empty", id="empty"),
        pytest.param(lambda _: HOUSES.read_bytes(), "specify the model before the data", id="csv"),
    ],
)
def test_predict_with_invalid_model_file(tsvr, tmp_path, transform_content, expected_message):
    (tmp_path / "m").write_bytes(transform_content(LINEAR_MODEL_PATH.read_bytes()))
    assert expected_message in tsvr("predict", "m", HOUSES, status=1).err


def test_load_models_with_fuzzed_file(tmp_path):
    """Each mutated file must either raise TsvrError or load with an unchanged fit record."""
    rng = np.random.default_rng(0)
    content, path = LINEAR_MODEL_PATH.read_bytes(), tmp_path / "m"
    expected_record = load_models(LINEAR_MODEL_PATH).models[0].record
    error_count = 0
    for _ in range(400):
        offset = rng.integers(200 if rng.random() < 0.5 else len(content))
        path.write_bytes(content[:offset] + rng.bytes(rng.integers(6)) + content[offset + rng.integers(6) :])
        try:
            assert load_models(path).models[0].record == expected_record
        except TsvrError:
            error_count += 1
    assert error_count > 350
