"""Tests of the `rank` command: significance tests and score table parsing."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests
from support import make_regression, write_csv

SCORE_TABLE = "data,A,B,C\nx,1.5,2,3\ny,1,3,2.5\nz,2,1,4\n"


@pytest.mark.parametrize(("dataset_count", "decimals"), [(6, 6), (15, 1), (60, 6)])
def test_rank_statistics_match_scipy_and_statsmodels(tsvr, dataset_count, decimals):
    rng = np.random.default_rng(dataset_count)
    scores = (rng.normal(size=(dataset_count, 5)) + np.array([0, 0.2, 0.5, 1, 2])).round(decimals)
    lines = [f"d{index},{','.join(map(str, row))}\n" for index, row in enumerate(scores)]
    Path("s.csv").write_text("set,a,b,c,d,e\n" + "".join(lines))
    report = tsvr("rank", "s.csv", "--against", "B", "-f", "json").json

    expected_tests = [stats.wilcoxon(scores[:, index], scores[:, 1]) for index in (0, 2, 3, 4)]
    expected_holm_p_values = multipletests([test.pvalue for test in expected_tests], method="holm")[1]
    actual_tests = np.array([[test["statistic"], test["p"], test["holm_p"]] for test in report["wilcoxon"].values()])
    np.testing.assert_allclose(actual_tests, np.c_[expected_tests, expected_holm_p_values])
    actual_ranks = [list(ranks.values()) for ranks in report["dataset_ranks"].values()]
    np.testing.assert_allclose(actual_ranks, stats.rankdata(scores, axis=1))
    assert report["friedman"]["chi2"] == pytest.approx(stats.friedmanchisquare(*scores.T).statistic)


def test_rank_with_compare_output_and_external_scores(tsvr, tmp_path):
    paths = [write_csv(tmp_path / f"d{seed}.csv", *make_regression(40, seed=seed)) for seed in range(3)]
    arguments = "compare", *paths, "-a", "lstsvr,svr", "-k", "linear,rbf", "--folds", 2, "--cache", "c"
    Path("compare.csv").write_text(tsvr(*arguments, "-f", "csv").out)
    compare_report = tsvr(*arguments, "-f", "json").json
    rank_report = tsvr("rank", "compare.csv", "-f", "json").json
    assert rank_report == {key: compare_report[key] for key in rank_report}
    assert {"ranks", "friedman"} <= rank_report.keys()
    assert tsvr("rank", "compare.csv", "--metric", "r2", "-f", "json").json["ranks"] == rank_report["ranks"]

    Path("external.csv").write_text("name,oracle\nD0,0\nd1,0\nd2,0\nd9,1\n")
    assert tsvr("rank", "compare.csv", "external.csv", "-f", "json", "--plot", "r.eps").json["ranks"]["oracle"] == 1
    assert "because a score is missing: d9" in tsvr("rank", "compare.csv", "external.csv").out


@pytest.mark.parametrize(
    "text",
    [
        SCORE_TABLE.replace(",", ";").replace(".", ","),
        "Table 2\n\n" + SCORE_TABLE.replace(",", "\t"),
        SCORE_TABLE.replace("1.5", "1.5 ± 0.2").replace("2.5", "2.5 (2)") + "Average,1,2,3\n",
        SCORE_TABLE + "w,1,-,2\n",
        SCORE_TABLE.replace("data", ""),
    ],
    ids=["decimal_comma", "title_and_tabs", "annotations_and_summary_row", "missing_score", "unnamed_first_column"],
)
def test_rank_with_score_table_variants(tsvr, text):
    Path("plain.csv").write_text(SCORE_TABLE)
    Path("variant.csv").write_text(text)
    assert tsvr("rank", "variant.csv", "-f", "json").json == tsvr("rank", "plain.csv", "-f", "json").json
    assert tsvr("rank", "variant.csv", "--higher-is-better", "-f", "json").json["ranks"]["C"] == pytest.approx(4 / 3)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (SCORE_TABLE + "x,9,2,3\n", "two different scores"),
        (SCORE_TABLE.replace("2.5", "good"), "'C' on 'y'"),
        ("A,B\n1.5,2\n2.5,1\n", "first column must contain data set names"),
        ("d,A,B\nx,1,2\n", "at least two data sets"),
    ],
)
def test_rank_rejects_invalid_score_table(tsvr, text, expected_message):
    Path("a.csv").write_text(text)
    assert expected_message in tsvr("rank", "a.csv", status=1).err


def test_default_control_with_missing_score_and_trailing_text_columns(tsvr):
    Path("s.csv").write_text("A,B,set,note\n,2.5,p,rerun\n1.5,2.5,q,\n1.1,2.2,r,\n3.5,2.5,s,ok\n")
    report = tsvr("rank", "s.csv", "-f", "json").json
    assert report["against"] == "A"
    assert report["ranks"] == {"A": 4 / 3, "B": 5 / 3}
    assert "q" in report["dataset_ranks"]
