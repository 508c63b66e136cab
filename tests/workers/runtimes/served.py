"""Send rows to a real worker, alone and together."""

import numpy as np


def served(stack, ref, rows):
    """Each output as an array with a row an item, from a batch that also holds a bad item.

    Every item's outputs are first shown to be those that it gets alone.
    """
    results = stack.predict(ref, rows[0], {"no such input": 1}, *rows[1:]).json()["results"]
    assert results.pop(1)["error"]["code"] == "invalid_input"
    assert [result.get("error") for result in results] == [None] * len(rows)
    for row, result in zip(rows, results, strict=True):
        alone = stack.predict(ref, row).json()["results"][0]["outputs"]
        assert alone.keys() == result["outputs"].keys()
        for name, value in alone.items():
            assert_same(result["outputs"][name], value)
    return {name: [r["outputs"][name] for r in results] for name in results[0]["outputs"]}


def assert_same(got, expected):
    if np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)
    else:
        np.testing.assert_array_equal(got, expected)


def version_of(stack, ref):
    name, number = ref.split("@")
    url = f"/api/v1/models/{name}/versions/{number}"
    return stack.http.get(url, headers=stack.manage_headers).json()
