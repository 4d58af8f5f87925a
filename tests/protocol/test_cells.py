import numpy as np
import pandas as pd
import pytest

import fsptorch as ft
from tests.catalogue import immigration

CLEAN = "id,time,spots,arm,note\n1,0.5,3,A,\n2,0.5,0,A,\n3,10,1200,A,\n4,10,7,B,\n"
OPTIONS = {"counts": {"X": "spots"}, "condition": "arm"}


def read(tmp_path, text, **options):
    (tmp_path / "cells.csv").write_text(text, "utf-8")
    return ft.read_cells(tmp_path / "cells.csv", **options)


def content(cells):
    return [(s.condition.upper(), s.time, s.values.ravel().tolist()) for s in cells.samples]


EXPECTED = [("A", 0.5, [3, 0]), ("A", 10, [1200]), ("B", 10, [7])]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("0.5", "0,5").replace("1200", "1.200"),
        "Counts, by hand\n\n" + CLEAN.upper().replace("\n2", "\n,,,,\n2") + "\n\n",
        CLEAN.replace(",", " , ").replace("0 , A", "0 , a"),
        CLEAN.replace(",\n", ",NaN\n").replace("time", "Time (min)").replace(",3,", ",3.0,"),
        CLEAN.replace("0.5", "0.5 min").replace(",10,", ",10min,"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    assert content(read(tmp_path, text, **OPTIONS)) == EXPECTED


def test_workbooks_and_frames(tmp_path):
    (tmp_path / "cells.csv").write_text(CLEAN)
    frame = pd.read_csv(tmp_path / "cells.csv")
    with pd.ExcelWriter(tmp_path / "cells.xlsx") as book:
        pd.DataFrame({"protocol": ["smFISH"]}).to_excel(book, sheet_name="notes")
        frame.to_excel(book, sheet_name="cells", startrow=3, startcol=1)
    found = ft.read_cells(tmp_path / "cells.xlsx", **OPTIONS)
    assert content(found) == content(ft.read_cells(frame, **OPTIONS)) == EXPECTED
    assert found.samples[0].rows.tolist() == [5, 6]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",3,", ",-3,", 'row 2, column "spots": "-3" is not a count'),
        (",7,", ",7.5,", 'row 5, column "spots": "7.5" is not a count'),
        (",0,A", ",,A", 'row 3, column "spots": the value is missing'),
        (",0,A", ",many,A", '"many" is not a number'),
        ("3,10", "3,", 'row 4, column "time"'),
        ("7,B", "7,", 'row 5, column "arm": the label is missing'),
        ("spots", "spot", 'unknown column "spots". Did you mean "spot"'),
    ],
)
def test_no_cell_is_dropped(tmp_path, old, new, message):
    with pytest.raises(ft.InputError, match=message):
        read(tmp_path, CLEAN.replace(old, new), **OPTIONS)


def test_a_column_for_each_time(tmp_path):
    found = read(tmp_path, "0min,1h,NaNmin\n1,4,NaN\n2,NaN,NaN\n", wide="X")
    assert (content(found), found.time_unit) == ([("", 0, [1, 2]), ("", 60, [4])], "min")
    with pytest.raises(ft.InputError, match='row 2, column "5": the value is missing'):
        read(tmp_path, "0,5\n1,\n2,4\n", wide="X")
    with pytest.raises(ft.InputError, match='"late", has values'):
        read(tmp_path, "0,5,late\n1,2,9\n2,4,3\n", wide="X")


def test_filters_doses_and_different_species():
    rows = [(1, 0, 1, 5, None), (1, 2, 1, None, 6), (1, 2, 2, 9, 9), (3, 2, 1.0, 1, 2)]
    frame = pd.DataFrame(rows, columns=["time", "Dose", "Day", "A", "B"])
    found = ft.read_cells(frame, counts=["A", "B"], inputs={"u": "dose"}, where={"day": "1"})
    seen = [(s.experiment.inputs["u"].values, s.experiment.observe) for s in found.samples]
    assert seen == [((0,), ("A",)), ((2,), ("B",)), ((2,), ("A", "B"))]
    with pytest.raises(ft.InputError, match='unknown value "3"'):
        ft.read_cells(frame, counts=["A"], where={"Day": 3})


def test_what_does_not_suit_the_model(tmp_path):
    timed = read(tmp_path, CLEAN.replace("time", "time [h]"), counts={"X": "spots"})
    with pytest.raises(ft.InputError, match="times are in h"):
        ft.log_likelihood(immigration(time_unit="minutes"), timed)
    with pytest.raises(ft.InputError, match='do not say what the input "u" was'):
        ft.log_likelihood(immigration(inputs={"u": 0}), timed)
    with pytest.raises(ft.InputError, match='`experiments` has no "B"'):
        read(tmp_path, CLEAN, **OPTIONS, experiments={"A": ft.Experiment([1])})
    with pytest.raises(ft.InputError, match="Fluorescence"):
        read(tmp_path, CLEAN, intensities={"X": "spots"})


def test_the_published_tables(outside):
    folder = outside("smfish")
    wide = ft.read_cells(folder / "Result_Exp1_rep2_RNA_TMR_total.csv", wide="RNA")
    frame = pd.read_csv(folder / "Result_Exp1_rep2_RNA_TMR_total.csv")
    assert len(wide) == 11_358
    assert wide.to_frame()["RNA"].sum() == np.nansum(frame)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("RNA_0min,RNA_10min\n0,12\n1,9\n", {"wide": "X"}, [("", 0, [0, 1]), ("", 10, [12, 9])]),
        ("Exp 3 2024\n0',10'\n0,12\n", {"wide": "X"}, [("", 0, [0]), ("", 10, [12])]),
        ("cell,30min\n1,12\n2,9\n", {"wide": "X"}, [("", 30, [12, 9])]),
        ("untreated,late\n0,12\n1,9\n", {"wide": "X"}, "no header row names times"),
        ("0,5\n1,2\nNA,NA\n3,4\n", {"wide": "X"}, "row 3.*missing"),
        ("X\n3\nNA\n5\n", {"time": 1}, "row 3.*missing"),
        ("note,time,X\n# 2 nuclei,1,4\n# checked\n,1,5\n", {}, [("", 1, [4, 5])]),
        ('time\tX\tnote\n1\t4\t"\n1\t5\t\n1\t6\t"\n', {}, "one cell of several rows"),
        ("Time (min) X area\n0 3 250\n", {}, [("", 0, [3])]),
        ("time cell area X\n0 250 3\n", {}, "4 words for 3 columns"),
        (
            "time,X,c\n1,2,+\n1,3,-\n1,4,3.1\n1,5,3.10\n",
            {"condition": "c"},
            [("+", 1, [2]), ("-", 1, [3]), ("3.1", 1, [4]), ("3.10", 1, [5])],
        ),
        ('time,X,d\n1,2,1.0\n1,3,"1,000"\n1,4,\n', {"where": {"d": 1}}, [("", 1, [2])]),
        ("time,X,d\n1,2,a\n1,3,\n1,4,\n", {"where": {"d": "a"}}, "label is missing"),
    ],
)
def test_a_table_is_read_right_or_refused(tmp_path, text, options, expected):
    options = options if "wide" in options else options | {"counts": ["X"]}
    if isinstance(expected, list):
        assert content(read(tmp_path, text, **options)) == expected
        return
    with pytest.raises(ft.InputError, match=expected):
        read(tmp_path, text, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("label", ["10 µM", "Müller", "Zoë Nâné", "±"])
def test_labels_keep_their_letters(tmp_path, label, encoding):
    (tmp_path / "cells.csv").write_text(f"time,X,day\n0,3,{label}\n5,4,{label}\n", encoding)
    data = ft.read_cells(tmp_path / "cells.csv", counts=["X"], replicate="day")
    assert set(data.to_frame()["replicate"]) == {label}


def test_a_date_in_a_workbook_is_the_date_as_typed(tmp_path):
    days = pd.to_datetime(["2026-03-02", "2026-03-09"])
    pd.DataFrame({"time": 0, "X": [3, 4], "day": days}).to_excel(tmp_path / "cells.xlsx")
    options = {"counts": ["X"], "replicate": "day", "where": {"day": "2026-03-09"}}
    frame = ft.read_cells(tmp_path / "cells.xlsx", **options).to_frame()
    assert frame[["replicate", "X"]].values.tolist() == [["2026-03-09", 4]]


def test_a_fingerprint_sees_which_counts_go_together_but_not_the_order_of_cells():
    def fingerprint(a, b):
        frame = pd.DataFrame({"time": 1, "A": a, "B": b})
        return ft.read_cells(frame, counts=["A", "B"]).samples[0].fingerprint

    assert fingerprint([1, 2], [5, 6]) == fingerprint([2, 1], [6, 5])
    assert fingerprint([1, 2], [5, 6]) not in {
        fingerprint([5, 6], [1, 2]),
        fingerprint([1, 2], [6, 5]),
    }
