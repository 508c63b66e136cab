"""The rules by which a table's columns and cells are read, in a file or in a DataFrame."""

# The cells that `pandas.read_csv` takes as missing.
NA_VALUES = frozenset({
    "", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null", "None",
    "NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN",
})  # fmt: skip
