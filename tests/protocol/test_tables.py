import pytest

import fsptorch as ft
from fsptorch.protocol.tables import Table

NAMES = ["k_on", "g"]


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "table.csv").write_bytes(text.encode(encoding))
    columns = Table.read(tmp_path / "table.csv", NAMES).numbers(NAMES)
    return {name: column.tolist() for name, column in columns.items()}


@pytest.mark.parametrize(
    "text",
    [
        "k_on,g\n0.5,1200\n2,3e-2\n",
        "k_on;g\r\n0,5;1200\r\n2;0,03\r\n",
        "K_ON\tG\n0.5\t1200\n2\t0.03",
        "Samples of k_on, g\n\nk_on,g\n0.5,1200\n,\n2,0.03\n\n",
        'note,g,k on,\n"a, b","1,200",0.5,\nc, 0.03 ,2,\n',
        "k_on;g\n0,5;1.200\n2;0,03\n",
        "k_on;g\n0,5;1\u00a0200\n2;0,03\n",
        "sep=;\nk_on;g\n0.5;1200\n2;0.03\n",
        "  k_on   g\n  0.5    1200\n  2      0.03\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_as_people_save_it(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == {"k_on": [0.5, 2], "g": [1200, 0.03]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("k_on;g\n1,234;2\n", "decimals or thousands"),
        ("k_on,g\n0,5,1,2\n", "row 2 has more cells than the 2"),
        ("k_on,g\n1,\n", 'row 2, column "g": the number is missing'),
        ("k_on,g\n1,2\n\n1,x\n", 'row 4, column "g": "x" is not a number'),
        ("k_on;g\n0.5;0,25\n", "for decimals as in other cells"),
        ("k_on,g,g\n1,2,3\n", "two columns"),
        ("a,b\n1,2\n", "no header row"),
        ("", "no header row"),
        ("k_on,g\n", "no rows"),
    ],
)
def test_a_doubtful_table_is_named(tmp_path, text, message):
    with pytest.raises(ft.InputError, match=message):
        read(tmp_path, text)
